"""A run's folder, with what is written in it for people: the report, and TensorBoard's log."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from fedcore.job import Job
from fedcore.report.live import reporting
from fedcore.runs.folder import Event, Listener, RunFolder

TENSORBOARD = "tensorboard"


@contextmanager
def run_folder(job: Job, out: Path | None, listener: Listener, *, fresh: bool = False) -> Iterator[RunFolder]:
    rounds_began = threading.Event()
    board: Any = None

    def listen(event: Event) -> None:
        nonlocal board
        if event["event"] == "round":
            rounds_began.set()
            if job.tensorboard:
                board = board or stack.enter_context(closing(_board(folder.path, event["round"])))
                for name in event.keys() - {"event", "round"}:
                    board.add_scalar(name, event[name], event["round"])
        listener(event)

    with RunFolder(job, out, listen, fresh=fresh) as folder, ExitStack() as stack:
        if job.report:
            stack.enter_context(reporting(folder.path, rounds_began))
        yield folder


def _board(folder: Path, first_round: int) -> Any:
    """Rounds that an interrupted attempt logged from `first_round` on are hidden."""
    from torch.utils.tensorboard import SummaryWriter

    return SummaryWriter(folder / TENSORBOARD, purge_step=first_round, flush_secs=5)
