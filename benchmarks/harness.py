"""Starting and measuring processes, for the benchmarks. Linux only."""

import argparse
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
import venv
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path

HERE = Path(__file__).resolve().parent
FEDCORE = [sys.executable, "-m", "fedcore"]


class Stage:
    """A scratch folder and the processes started in it. None outlives it."""

    def __init__(self, folder):
        self.folder = folder
        self.port = free_port()
        self.log = folder / "log"
        self.processes = []
        self.forks = []

    def start(self, *command, stdout=None, **environment):
        with self.log.open("ab") as log:
            # Processes share the cores, so none may spin up a pool of its own.
            environment = os.environ | {"OMP_NUM_THREADS": "1"} | environment
            process = subprocess.Popen(
                list(map(str, command)), cwd=self.folder, env=environment, stdout=stdout or log, stderr=log
            )
        self.processes.append(process)
        return process

    def serve(self, *options):
        return self.start(*FEDCORE, "serve", "--port", self.port, "--out", "run", *options)

    def certify(self, sites):
        self.finish(self.start(*FEDCORE, "certs", "init"))
        self.finish(self.start(*FEDCORE, "certs", "issue", *(f"--id={site}" for site in sites)))

    def finish(self, process):
        """Wait for it to succeed. Returns its peak resident memory in MiB."""
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            raise RuntimeError(f"{process.args[:5]} ended with {process.returncode}:\n{self.log_tail()}")
        return usage.ru_maxrss / 1024

    def wait_for_port(self):
        for _ in range(600):
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", self.port)) == 0:
                    return
            time.sleep(0.1)
        raise RuntimeError(f"The server never listened:\n{self.log_tail()}")

    def log_tail(self):
        return self.log.read_text()[-3000:]

    def events(self, kind):
        return read_events(self.folder / "run", kind)

    def summary(self):
        return json.loads((self.folder / "run/summary.json").read_text())


@contextmanager
def staged():
    # Not the system's temporary folder: that may be memory, where checkpoints would cost nothing.
    scratch = HERE.parent / "runs"
    scratch.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=scratch, prefix="benchmark-") as folder:
        stage = Stage(Path(folder))
        try:
            yield stage
        finally:
            for forked in stage.forks:
                forked.kill()
            for process in stage.processes:
                if process.returncode is None:
                    process.kill()
                    process.wait()


def simulated(**options):
    """A comparison whose folders are thrown away. Its summaries remain."""
    import fedcore

    with staged() as stage:
        return fedcore.simulate(out=stage.folder / "runs", report=False, **options)


def spread(values, form="{:.3f}"):
    """A column of a data frame as its mean and deviation. Gaps are runs that never got there."""
    known = values.dropna().astype(float)
    if known.empty:
        return "never"
    text = form.format(known.mean()) + (f" ± {form.format(known.std())}" if len(known) > 1 else "")
    return text + (f" ({len(known)} of {len(values)})" if len(known) < len(values) else "")


def verdict(target, is_met):
    return target + ", **missed**" * (not is_met)


def markdown(rows):
    """Prints each row as it comes."""
    for number, row in enumerate(rows):
        print("| " + " | ".join(row) + " |" + ("" if number else "\n|" + "---|" * len(row)), flush=True)
    print()


def print_tables(description, tables, seeds):
    """A command that takes the folder of data, and the names of some of the tables."""
    named = {table.__name__: table for table in tables}
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("tables", nargs="*", default=list(named), help=", ".join(named))
    parser.add_argument("--seeds", type=int, default=seeds)
    options = parser.parse_args()
    for name in options.tables:
        markdown(named[name](options.folder, options.seeds))


def read_events(run, kind):
    """The events of one kind so far. The run may still be writing."""
    if not (run / "events.jsonl").exists():
        return []
    lines = (run / "events.jsonl").read_text().splitlines(keepends=True)
    return [event for line in lines if line.endswith("\n") and (event := json.loads(line))["event"] == kind]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def model_extremes(path):
    # In another process: a child's peak memory starts at its parent's, so this one must stay small.
    script = (
        "import sys, safetensors.numpy as s; weights = s.load_file(sys.argv[1]).values(); "
        "print(min(w.min() for w in weights), max(w.max() for w in weights))"
    )
    return list(map(float, subprocess.check_output([sys.executable, "-c", script, path]).split()))


def check_moved(extremes, expected):
    if not all(abs(value - expected) < 1e-3 * expected for value in extremes):
        raise RuntimeError(f"The weights should be {expected}, but range over {extremes}.")


def install_beside(name, *installs):
    """A peer gets an environment of its own, .venv-NAME."""
    home = HERE.parent / f".venv-{name}"
    if not (home / "installed").exists():
        venv.create(home, with_pip=True)
        for arguments in installs:
            subprocess.run([home / "bin/python", "-m", "pip", "install", "--quiet", *arguments], check=True)
        (home / "installed").touch()


def install_flower():
    install_beside("flower", ["flwr==1.42.0"])


def install_peers():
    torch = f"torch=={version('torch').partition('+')[0]}"
    # BlazeFL declares Python 3.12, and runs on 3.11. ByzFL's rules need none of its other requirements.
    alone = ["--ignore-requires-python", "--no-deps", "blazefl==2.0.*", "byzfl==0.0.11"]
    install_beside("peers", [torch, "pfl==0.6.0", "scipy"], alone)


def isolate():
    """Start this script again, in a network namespace that has only loopback."""
    os.environ["FEDCORE_ISOLATED"] = "1"
    inside = ["sh", "-c", 'ip link set lo up && exec "$@"', "-", sys.executable, *sys.argv]
    os.execvp("unshare", ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else []), *inside])
