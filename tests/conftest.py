import pytest
import torch
from federation import Federation

torch.set_num_threads(1)


@pytest.fixture
def fed(tmp_path):
    federation = Federation(tmp_path)
    yield federation
    federation.stop()
