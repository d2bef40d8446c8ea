"""Starting many processes that need torch, while importing it only once."""

import multiprocessing
import signal
import sys

from fedcore.job import Job

if sys.platform == "win32":
    CONTEXT = multiprocessing.get_context("spawn")
else:
    CONTEXT = multiprocessing.get_context("forkserver")


def warm_up(job: Job) -> None:
    """Let the process that will fork the sites do its imports while the caller does its own."""
    if sys.platform != "win32":
        from multiprocessing import forkserver, resource_tracker

        CONTEXT.set_forkserver_preload(
            [
                "fedcore.launch.bench",
                *(["torch_geometric.nn"] if job.model.startswith(("gcn", "gin")) else []),
                *(["fedcore.explain.warm_up"] if job.explain else []),
            ]
        )
        resource_tracker.ensure_running()  # first, since starting it unblocks signals
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})  # inherited: Ctrl-C is ours to handle
        forkserver.ensure_running()
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT})
