"""Keeping a run's report fresh. Another process draws it, so it costs the run no memory and no pauses."""

import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fedcore.runs.claim import EVENTS, SUMMARY

FIRST_SECONDS = 3  # a shorter run is over before anyone looks
LEAST_SECONDS = 5
RESTS = 10  # times as long as the drawing took
LOOK_SECONDS = 0.2


@contextmanager
def reporting(folder: Path, rounds_began: threading.Event) -> Iterator[None]:
    """Redraws while the run goes on, and once more if it finishes."""
    ended = threading.Event()
    thread = threading.Thread(target=_refresh, args=(folder, rounds_began, ended), daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
    if (folder / SUMMARY).exists():
        from fedcore.report.single import write_report

        write_report(folder)


def _refresh(folder: Path, rounds_began: threading.Event, ended: threading.Event) -> None:
    pause, drawn = float(FIRST_SECONDS), 0
    while not ended.wait(pause):
        pause = LOOK_SECONDS
        if rounds_began.is_set() and (size := (folder / EVENTS).stat().st_size) != drawn:
            began, drawn = time.monotonic(), size
            # -P keeps the current folder, with whatever files it has, off the path of imports.
            command = [sys.executable, "-P", "-m", __name__, str(folder)]
            with subprocess.Popen(command, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as drawing:
                while drawing.poll() is None and not ended.wait(LOOK_SECONDS):
                    pass
                drawing.kill()
            pause = max(LEAST_SECONDS, min(RESTS * (time.monotonic() - began), 600))


if __name__ == "__main__":
    if hasattr(os, "nice"):
        os.nice(5)
    from fedcore.report.single import write_report

    write_report(Path(sys.argv[1]))
