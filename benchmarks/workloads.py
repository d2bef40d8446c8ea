"""The round workloads. Every client adds STEP to every weight and replies."""

from typing import NamedTuple

STEP = 0.001
WARM_UP_ROUNDS = 2


def resnet18_shapes():
    """The 62 parameter tensors of a ResNet-18 with 10 classes: 11.2 million values."""
    shapes = [(64, 3, 7, 7), (64,), (64,)]
    for before, width in [(64, 64), (64, 128), (128, 256), (256, 512)]:
        for inputs in (before, width, width, width):
            shapes += [(width, inputs, 3, 3), (width,), (width,)]
        if before != width:
            shapes += [(width, before, 1, 1), (width,), (width,)]
    return [*shapes, (10, 512), (10,)]


class Workload(NamedTuple):
    shapes: list
    clients: int
    processes: int
    rounds: int

    def ids_in(self, process):
        return range(process + 1, self.clients + 1, self.processes)


WORKLOADS = {
    "large": Workload(resnet18_shapes(), clients=10, processes=10, rounds=10),
    # Few rounds and processes, so that Flower and its clients fit in 24 GiB.
    "large-30": Workload(resnet18_shapes(), clients=30, processes=10, rounds=3),
    "many": Workload([(100_000,)], clients=100, processes=2, rounds=40),
    # Shapes that nothing was tuned on.
    "tensors": Workload([(32, 32)] * 2000, clients=10, processes=2, rounds=10),
    "tiny": Workload([(64, 10), (10,)], clients=4, processes=4, rounds=200),
    # For privacy.py.
    "million": Workload([(1_000_000,)], clients=10, processes=2, rounds=20),
    "many-briefly": Workload([(100_000,)], clients=100, processes=2, rounds=7),
    # For scale.py.
    "crowd-500": Workload([(1000,)], clients=500, processes=5, rounds=6),
    "crowd-5000": Workload([(1000,)], clients=5000, processes=5, rounds=6),
    "model-200mb": Workload([(5_000_000,)] * 10, clients=2, processes=2, rounds=4),
    "model-2gb": Workload([(50_000_000,)] * 10, clients=2, processes=2, rounds=4),
}
