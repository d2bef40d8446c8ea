"""Starting many processes that need torch, while importing it only once."""

import multiprocessing
import sys

if sys.platform == "win32":
    CONTEXT = multiprocessing.get_context("spawn")
else:
    CONTEXT = multiprocessing.get_context("forkserver")


def warm_up() -> None:
    """Let the process that will fork the sites do its imports while the caller does its own."""
    if sys.platform != "win32":
        from multiprocessing import forkserver

        CONTEXT.set_forkserver_preload(["fedcore.launch.bench", "sklearn.datasets"])
        forkserver.ensure_running()
