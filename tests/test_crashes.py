"""The server dies at the worst moments, and the same command goes on."""

import errno
import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import chaos
import forked
import pytest
from federation import WAIT, Federation, Vector, adding

import fedcore
from fedcore.programs import closing, coordinator
from fedcore.runs import checkpoint, folder
from fedcore.training.objectives.classification import Classification

JOB = ["--clients=3", "--per-round=2", "--rounds=6", "--server-step=adam", "--epochs=1", "--patience=15"]


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def sabotage(owner, name, call, act):
    """Make the `call`th call of a function do `act(original, *arguments)` instead."""
    original, calls = getattr(owner, name), []

    def replacement(*arguments, **keywords):
        calls.append(None)
        if len(calls) == call:
            return act(lambda: original(*arguments, **keywords), *arguments)
        return original(*arguments, **keywords)

    setattr(owner, name, replacement)


def dying_server(*words):
    def half_written(write, tensors, path, metadata):
        write()
        os.truncate(path, path.stat().st_size // 2)
        die()

    def full_disk(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    sabotage(
        *{
            "checkpoint write": (checkpoint, "save_file", 5, half_written),
            "between renames": (Path, "replace", 8, lambda rename, *_: (rename(), die())),
            "update accepted": (coordinator.Coordinator, "_record", 3, lambda record, *_: (record(), die())),
            "evaluation": (Classification, "scores", 2, lambda *_: die()),
            "delivery": (closing, "deliver", 1, lambda *_: die()),
            "full disk": (checkpoint, "save_file", 5, full_disk),
            "summary": (folder.RunFolder, "save_summary", 1, lambda *_: die()),
        }[os.environ["MOMENT"]]
    )
    forked.command(*words)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    fed = Federation(tmp_path_factory.mktemp("unbroken"))
    try:
        fed.serve(*JOB)
        for process in [*(fed.join(site) for site in (1, 2, 3)), fed.server]:
            process.ends()
        return fed.summary
    finally:
        fed.stop()


def assert_like(fed, unbroken):
    for key in ("model_sha256", "rounds", "updates", "rejected", "accuracy"):
        assert fed.summary[key] == unbroken[key]
    untimed = {"rows_per_second": None, "mbps": None}
    ours, theirs = (
        {s: own | untimed for s, own in run["per_client"].items()} for run in (fed.summary, unbroken)
    )
    assert ours == theirs
    assert [event["round"] for event in fed.events("round")] == [1, 2, 3, 4, 5, 6]
    assert len(fed.events("update")) == 12


@pytest.mark.parametrize(
    ("moment", "resumes_after"),
    [
        ("checkpoint write", 2),
        ("between renames", 2),
        ("update accepted", 2),
        ("evaluation", 6),
        ("delivery", 6),
    ],
)
def test_a_killed_server_resumes_to_the_unbroken_result(fed, unbroken, moment, resumes_after):
    fed.command("certs", "init").ends()
    fed.serve(*JOB, entry=dying_server, MOMENT=moment)
    sites = [fed.join(site) for site in (1, 2, 3)]
    fed.server.ends(-signal.SIGKILL)
    assert (fed.run / "model.safetensors").exists() == (resumes_after == 6)
    fed.serve(*JOB).says(f"Resuming after round {resumes_after},")
    for process in (fed.server, *sites):
        process.ends()
    assert_like(fed, unbroken)
    copies = list(fed.folder.glob("runs/site-*/model.safetensors"))
    assert len(copies) == 3


def test_a_server_killed_after_its_sites_have_gone_still_writes_the_summary(fed, unbroken):
    fed.serve(*JOB, entry=dying_server, MOMENT="summary")
    for site in [fed.join(site) for site in (1, 2, 3)]:
        site.ends()
    fed.server.ends(-signal.SIGKILL)
    fed.serve(*JOB[:-1], "--patience=1").ends()
    assert_like(fed, unbroken)


@pytest.mark.parametrize("damage", ["flip", "truncate", "empty"])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(fed, unbroken, damage):
    fed.serve(*JOB, entry=dying_server, MOMENT="update accepted")
    sites = [fed.join(site) for site in (1, 2, 3)]
    fed.server.ends(-signal.SIGKILL)
    path = fed.run / "checkpoint.safetensors"
    data = bytearray(path.read_bytes())
    data[-100] ^= 1
    path.write_bytes({"flip": data, "truncate": data[:-9], "empty": b""}[damage])
    fed.serve(*JOB).says("(?s)is damaged.*Resuming after round 1,")
    for process in (fed.server, *sites):
        process.ends()
    assert_like(fed, unbroken)


def started(fed, *options):
    """A long run, a few rounds in."""
    server = fed.serve_external(1, 40, *options)
    site = fed.site(1, adding(1, 0.05))
    fed.reaches_round(3)
    return server, site


def test_when_every_checkpoint_is_damaged_nothing_is_overwritten(fed):
    started(fed)[0].kill()
    for path in fed.run.glob("checkpoint*"):
        path.write_bytes(b"rubbish")
    events = (fed.run / "events.jsonl").read_bytes()
    again = fed.command("serve", "--model=external", "--clients=1", "--rounds=40", "--out=run", "--port=0")
    assert "Every checkpoint in run is damaged" in again.ends(1).log
    assert (fed.run / "events.jsonl").read_bytes() == events


def test_a_full_disk_stops_the_run_cleanly(fed, unbroken):
    fed.serve(*JOB, entry=dying_server, MOMENT="full disk")
    sites = [fed.join(site) for site in (1, 2, 3)]
    assert "No space left on device. Make room" in fed.server.ends(1).log
    fed.serve(*JOB)
    for process in (fed.server, *sites):
        process.ends()
    assert_like(fed, unbroken)


def test_a_really_full_disk_does_too(fed):
    fed.run.mkdir()
    if (
        not shutil.which("mount")
        or subprocess.run(["mount", "-t", "tmpfs", "-o", "size=2m", "none", fed.run]).returncode
    ):
        pytest.skip("cannot mount a small disk here")
    try:
        server = fed.serve_external(1, 40)
        site = fed.site(1, adding(1, 0.05), Vector(50_000))
        fed.reaches_round(2)
        while server.running:
            with (
                (fed.run / "filler").open("ab", buffering=0) as filler,
                pytest.raises(OSError, match="No space"),
            ):
                while True:
                    filler.write(bytes(4096))
            time.sleep(0.01)
        assert "No space left on device" in server.ends(1).log
        (fed.run / "filler").unlink()
        fed.serve_external(1, 40).ends()
        assert (site.result(WAIT).w == 40).all()
    finally:
        fed.stop()
        subprocess.run(["umount", "--lazy", fed.run], check=True)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_ctrl_c_saves_and_says_how_to_go_on(fed, number):
    server, site = started(fed)
    server.signal(number)
    saved = server.ends(1).says(r"with (\d+) rounds saved in run\. To resume, run the same command")[1]
    fed.serve_external(1, 40, "--deadline=100").says(f"Resuming after round {saved},")
    assert site.result(WAIT).w.tolist() == [40, 40, 40]
    fed.server.ends()


def test_frozen_weights_and_a_revived_selector_survive_a_restart(fed):
    (fed.folder / "turns.py").write_text(
        "import torch\nfrom fedcore.selection import Selector\n"
        "class InTurn(Selector):\n"
        "    def choose(self, candidates, count, random):\n"
        "        self.state['calls'] = self.state.get('calls', torch.tensor(-1)) + 1\n"
        "        return [candidates[self.state['calls'] % 3]]\n"
    )

    def model():
        made = Vector()
        made.frozen = Vector(5, 7.0).requires_grad_(False)
        return made

    job = (3, 30, "--per-round=1", "--selector=turns.py:InTurn")
    fed.serve_external(*job)
    sites = [fed.site(site, adding(1, 0.03), model()) for site in (1, 2, 3)]
    fed.reaches_round(5)
    fed.server.kill()
    fed.serve_external(*job).ends()
    assert [update["site"] for update in fed.events("update")] == ["1", "2", "3"] * 10
    assert fed.model["frozen.w"].tolist() == sites[0].result(WAIT).frozen.w.tolist() == [7] * 5


def test_a_run_folder_is_never_shared_or_overwritten(fed):
    def refusal(rounds):
        words = ["serve", "--model=external", "--clients=1", "--rounds", rounds, "--out=run", "--port=0"]
        return fed.command(*words).ends(2).log

    server, site = started(fed)
    server.signal(signal.SIGSTOP)
    assert "Another server is using run" in refusal(40)
    server.kill()
    assert "another job, with --rounds 40" in refusal(41)
    fed.serve_external(1, 40).ends()
    site.result(WAIT)
    before = {path.name: path.read_bytes() for path in fed.run.iterdir()}
    assert "holds a finished run" in refusal(40)
    assert {path.name: path.read_bytes() for path in fed.run.iterdir()} == before


def test_without_out_an_unfinished_run_is_resumed_and_a_finished_one_left_alone(fed):
    job = ["bench", "--clients=2", "--rounds=30", "--speeds=lognormal:sigma=0,median=5e-5"]
    first = fed.command(*job)
    first.says("round 3/")
    first.kill()
    assert "Resuming" in fed.command(*job).ends().log
    assert len(list(fed.folder.glob("runs/*"))) == 1
    assert "Resuming" not in fed.command(*job).ends().log
    assert len(list(fed.folder.glob("runs/*/summary.json"))) == 2


def test_a_site_does_not_drift_into_another_run(fed):
    server, site = started(fed)
    server.kill()
    shutil.rmtree(fed.run)
    fed.serve_external(1, 40)
    with pytest.raises(fedcore.FedcoreError, match="started another run"):
        site.result(WAIT)


@pytest.mark.parametrize("mode", chaos.MODES)
def test_a_short_chaos_run(mode):
    assert sum(chaos.endure(mode, faults=10, seed=1).values()) == 10
