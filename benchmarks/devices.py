"""The built-in loop on a GPU, beside one core of that machine. Without a GPU it prints nothing.

.venv/bin/python benchmarks/devices.py
"""

import torch
from harness import markdown, simulated

JOBS = {
    "`mlp`, stacked": {"model": "mlp"},
    "`mlp:hidden=2048,layers=3`, stacked": {"model": "mlp:hidden=2048,layers=3", "lr": 0.05},
    "`cnn`": {"model": "cnn", "lr": 0.05},
}


def rows():
    yield ["Model", "CPU, ms a round", "CUDA", "Faster", "Accuracy, CPU / CUDA"]
    for name, job in JOBS.items():
        cpu, cuda = (simulated(device=d, rounds=10, workers=1, **job).summary for d in ("cpu", "cuda"))
        times = [1000 * summary["round_seconds"] for summary in (cpu, cuda)]
        scores = f"{cpu['accuracy']:.3f} / {cuda['accuracy']:.3f}"
        yield [name, *(f"{ms:,.0f}" for ms in times), f"{times[0] / times[1]:.1f}x", scores]


if __name__ == "__main__":
    if torch.cuda.is_available():
        markdown(rows())
