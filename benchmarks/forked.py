"""Real processes that start in milliseconds, forked from one that has already imported torch."""

import gc
import multiprocessing
import os
import sys

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    [
        "fedcore.launch.bench",
        "fedcore.launch.external",
        "fedcore.cli.serve",
        "sklearn.datasets",
        "fedcore.report.single",
        "fedcore.launch.comparison",
        "fedcore.tables.reading",
    ]
)


def fork(function, *arguments, folder, log, output=None, environment=None):
    """Run `function(*arguments)` in `folder`, with standard error going to `log`."""
    process = CONTEXT.Process(
        target=_enter, args=(function, arguments, folder, log, output or log, environment)
    )
    log.touch()
    process.start()
    return process


def _enter(function, arguments, folder, log, output, environment):
    import torch

    gc.freeze()  # or each collection would walk, and so copy, all that was imported
    torch.set_num_threads(1)
    os.chdir(folder)
    os.environ.update(environment or {})
    for path, descriptor in ((output, 1), (log, 2)):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    function(*arguments)


def command(*words):
    """The fedcore command, as a function to fork."""
    from fedcore.cli import main

    sys.argv = ["fedcore", *map(str, words)]
    main()
