"""A folder in which a test runs real servers and sites."""

import itertools
import json
import os
import re
import signal
import threading
import time
from concurrent.futures import Future
from multiprocessing import forkserver

import forked
import torch
from harness import read_events
from raw import RawSite
from safetensors.torch import load_file

import fedcore
from fedcore.identity import authority
from fedcore.text import flag

WAIT = 90


def until(condition, what="the condition", seconds=WAIT):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what() if callable(what) else what}"
        time.sleep(0.01)
    return result


def in_thread(function, *arguments):
    future = Future()

    def run():
        try:
            future.set_result(function(*arguments))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def command_with_our_forkserver(address, *words):
    """bench would start one of its own, and spend seconds on importing torch in it."""
    forkserver._forkserver._forkserver_address = address
    forkserver.ensure_running = forkserver._forkserver.ensure_running = lambda: None
    forked.command(*words)


def dying_in_round_five(*words):
    from fedcore.programs.run import Run

    def save(run, save=Run.save):
        if run.progress.rounds >= 5:
            os.kill(os.getpid(), signal.SIGKILL)
        return save(run)

    Run.save = save
    forked.command(*words)


class Vector(torch.nn.Module):
    def __init__(self, size=3, value=0.0, dtype=torch.float32):
        super().__init__()
        self.w = torch.nn.Parameter(torch.full((size,), value, dtype=dtype))


def adding(step, seconds=0.0):
    def body(model, task):
        time.sleep(seconds)
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.data.add_(step)

    return body


class Process:
    def __init__(self, process, log, output):
        self._process, self._log, self._output = process, log, output
        self.pid = process.pid

    @property
    def log(self):
        return self._log.read_text()

    @property
    def output(self):
        return self._output.read_text()

    @property
    def running(self):
        return self._process.is_alive()

    def says(self, pattern):
        def found():
            running = self.running
            match = re.search(pattern, self.log)
            assert match or running, f"it ended without saying {pattern!r}:\n{self.log}"
            return match

        return until(found, lambda: f"{pattern!r} in:\n{self.log}")

    def ends(self, status=0, seconds=WAIT):
        self._process.join(seconds)
        assert self._process.exitcode == status, self.log
        assert "Traceback" not in self.log, self.log
        return self

    def signal(self, number):
        os.kill(self.pid, number)

    def kill(self):
        if self.running:
            self.signal(signal.SIGKILL)
        self._process.join()


class Federation:
    def __init__(self, folder):
        self.folder, self.certs, self.run = folder, folder / "certs", folder / "run"
        self.port = 0
        self._numbers = itertools.count()
        self._processes, self._closers = [], []

    def fork(self, function, *arguments, **environment):
        log, output = (self.folder / f"{next(self._numbers)}.{suffix}" for suffix in ("err", "out"))
        process = forked.fork(
            function, *arguments, folder=self.folder, log=log, output=output, environment=environment
        )
        self._processes.append(Process(process, log, output))
        return self._processes[-1]

    def command(self, *words, as_users_do=False, **environment):
        if words[:1] == ("bench",) and not as_users_do:
            forkserver.ensure_running()
            address = forkserver._forkserver._forkserver_address
            return self.fork(command_with_our_forkserver, address, *words, **environment)
        return self.fork(forked.command, *words, **environment)

    def serve(self, *options, entry=forked.command, **environment):
        """Starts listening on a free port, and on the same one after a restart."""
        words = [
            "serve",
            "--port",
            self.port,
            "--out",
            "run",
            "--no-report",
            *options,
        ]  # drawing takes a second
        self.server = self.fork(entry, *words, **environment)
        self.port = int(self.server.says(r"Serving on [\d.]+:(\d+)")[1])
        return self.server

    def serve_external(self, clients, rounds, *options, **keywords):
        return self.serve("--model=external", "--clients", clients, "--rounds", rounds, *options, **keywords)

    @property
    def address(self):
        return f"127.0.0.1:{self.port}"

    def join(self, site, *options, **environment):
        return self.command("join", "--id", site, "--server", self.address, *options, **environment)

    def site(self, site, body, model=None, examples=10, **options):
        """A site with its own loop, in a thread. The future gives its final model."""
        model = Vector() if model is None else model
        options = {"server": self.address, "certs": self.certs, "out": self.folder, "give_up": 20} | options

        def loop():
            with fedcore.join(model, id=site, examples=examples, **options) as rounds:
                for task in rounds:
                    if body(model, task) == "leave":
                        break
            return model

        return in_thread(loop)

    def sites(self, bodies, models=None, examples=None):
        """Runs one site for each body, to the end of the run."""
        futures = [
            self.site(number + 1, body, models and models[number], examples[number] if examples else 10)
            for number, body in enumerate(bodies)
        ]
        finals = [future.result(WAIT) for future in futures]
        self.server.ends()
        return finals

    def run_through_a_kill(self, options):
        """The server and one site die as the fifth round ends, and the same commands finish the run."""
        flags = [flag(key) if value is True else f"{flag(key)}={value}" for key, value in options.items()]
        authority.provide_local(self.certs, ids := [str(n + 1) for n in range(options["clients"])], hosts=[])
        self.serve(*flags, entry=dying_in_round_five)
        sites = list(map(self.join, ids))
        self.server.ends(-signal.SIGKILL)
        sites[0].kill()
        self.serve(*flags).says("Resuming")
        for process in (self.join(1), *sites[1:], self.server):
            process.ends()

    def raw(self, site, **options):
        authority.provide_local(self.certs, [str(site)])
        return self.closing(RawSite(self.port, self.certs / f"site-{site}.pem", str(site), **options))

    def closing(self, thing):
        self._closers.append(thing.close)
        return thing

    def events(self, kind):
        assert (self.run / "events.jsonl").exists()
        return read_events(self.run, kind)

    def reaches_round(self, number):
        until(lambda: len(self.events("round")) >= number, lambda: f"round {number}:\n{self.server.log}")

    @property
    def summary(self):
        return json.loads((self.run / "summary.json").read_text())

    @property
    def model(self):
        return load_file(self.run / "model.safetensors")

    def stop(self):
        for process in self._processes:
            process.kill()
        for close in self._closers:
            close()
