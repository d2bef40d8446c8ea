import fcntl
import gc
from functools import partial

import pytest
import torch
from federation import Federation

import fedcore

torch.set_num_threads(1)


def pytest_collection_modifyitems(items):
    """Those that must be alone come first, while nobody has a long test to finish for them."""
    items.sort(key=lambda item: not item.get_closest_marker("alone"))
    gc.freeze()  # or each collection would walk all that the tests have imported


@pytest.fixture(autouse=True)
def turn(request, tmp_path_factory):
    """Tests run side by side, but one marked `alone` would upset the others' timers, so they wait."""
    shared = tmp_path_factory.getbasetemp()
    shared = shared.parent if hasattr(request.config, "workerinput") else shared
    with (shared / "door").open("w") as door, (shared / "room").open("w") as room:
        fcntl.flock(door, fcntl.LOCK_EX)
        fcntl.flock(room, fcntl.LOCK_EX if request.node.get_closest_marker("alone") else fcntl.LOCK_SH)
        fcntl.flock(door, fcntl.LOCK_UN)
        yield


@pytest.fixture
def fed(tmp_path):
    federation = Federation(tmp_path)
    yield federation
    federation.stop()


@pytest.fixture
def simulate(tmp_path, monkeypatch):
    """`fedcore.simulate` in the test's folder, without the seconds that reports and workers take."""
    monkeypatch.chdir(tmp_path)
    return partial(fedcore.simulate, report=False, workers=1)
