"""Codecs: what they cost in time and accuracy, and what they save.

.venv/bin/python benchmarks/thin_links.py DATA_FOLDER [timing] [throttled] [savings] [--seeds 2]
"""

import math
import statistics
import time

import forked
import numpy as np
import torch
from harness import print_tables, staged
from proxy import Proxy
from rounds import median_round
from watching import watched_all
from workloads import resnet18_shapes

import fedcore
from fedcore.completion import make_job
from fedcore.compression import CODECS
from fedcore.compression.broadcast import Replay, Trail, publish
from fedcore.compression.transfer import Transfer, pieces_of
from fedcore.launch.participation import courier_for
from fedcore.layout import PACKED
from fedcore.messages import Reply, Task
from fedcore.models import Binding

SEGMENT = "trainable.float32"
SIZE = sum(map(math.prod, resnet18_shapes()))
MBPS, ROUNDS = 100, 5


def resnet():
    return torch.nn.ParameterList(torch.zeros(shape) for shape in resnet18_shapes())


def changes(seed):
    """With heavy tails, as real updates have."""
    return torch.from_numpy(np.random.default_rng(seed).laplace(0, 1e-3, SIZE).astype(np.float32))


def timed(work, *arguments):
    """The median seconds, and the result."""
    seconds = []
    for _ in range(5):
        began, result = time.perf_counter(), work(*arguments)
        seconds.append(time.perf_counter() - began)
    return statistics.median(seconds), result


def timing(folder, seeds):
    """On one thread. A codec pays where the bytes that it saves would take longer than all its work."""
    torch.set_num_threads(1)
    yield [
        "Codec",
        "Bits a weight, up",
        "Down",
        "Site, ms",
        "Server, ms",
        "Downloads, ms",
        "Pays below, Mbit/s",
    ]
    layout, start, trained = Binding(resnet()).layout, {SEGMENT: torch.zeros(SIZE)}, {SEGMENT: changes(0)}
    for name in CODECS.pieces:
        job, task = make_job({"codec": name}), Task(id=1, kind="train", round=1, lineage=[1])
        transfer = Transfer(job, *pieces_of(job), layout, classes=0)
        with staged() as stage:  # error feedback reads and writes a file, as at a real site
            courier = courier_for("1", stage.folder, transfer)
            at_site, (_, sent) = timed(courier.pack, task, Reply(task=1), trained, start)
        at_server, update = timed(transfer.unpack, task, sent[PACKED])
        for_downloads, down = 0, layout.trainable_bytes
        if transfer.codec.is_summed:
            at_server += timed(
                transfer.codec.hashes(SIZE).estimate, update.delta.view(transfer.codec.rows, -1).numpy()
            )[0]
        if transfer.codec.both:
            for_downloads, (_, trail) = timed(publish, transfer, start, Trail(), trained[SEGMENT], 0)
            for_downloads += timed(
                lambda t, steps: Replay(t).caught_up(start, 1, steps), transfer, trail.since(1)
            )[0]
            down = len(trail.since(1))
        saved = 2 * layout.trainable_bytes - len(sent[PACKED]) - down
        yield [
            f"`{name}`",
            *(f"{8 * size / SIZE:.3g}" for size in (len(sent[PACKED]), down)),
            *(f"{1000 * seconds:.0f}" if seconds else "" for seconds in (at_site, at_server, for_downloads)),
            f"{round(8e-6 * saved / (at_site + at_server + for_downloads), -1):,.0f}" if saved > 0 else "",
        ]


def moving_site(site, port):
    model, change = resnet(), changes(site)
    with fedcore.join(model, id=site, examples=100, server=f"127.0.0.1:{port}") as rounds:
        for _ in rounds:
            for weight, own in zip(model, change.split([weight.numel() for weight in model]), strict=True):
                weight.data += own.view_as(weight)


def throttled_round(sites, codec):
    with staged() as stage:
        stage.certify(range(1, sites + 1))
        server = stage.serve("--model=external", "--clients", sites, "--rounds", ROUNDS, "--codec", codec)
        stage.wait_for_port()
        proxy = Proxy(stage.port, MBPS)
        for site in range(1, sites + 1):
            stage.forks.append(forked.fork(moving_site, site, proxy.port, folder=stage.folder, log=stage.log))
        stage.finish(server)
        proxy.close()
        if stage.summary()["updates"] != sites * ROUNDS:
            raise RuntimeError("Some updates did not count.")
        return median_round([event["time"] for event in stage.events("round")])


def throttled(folder, seeds):
    codecs = ["int8:both=true", "top-k", "double-ended", "sign"]
    yield ["Sites", "Plain", *(f"`{codec}`" for codec in codecs)]
    for sites in (1, 3):
        plain, *others = (throttled_round(sites, codec) for codec in ["none", *codecs])
        yield [str(sites), f"{plain:.2f} s", *(f"{own:.2f} s, {plain / own:.1f}x" for own in others)]


def savings(folder, seeds):
    femnist = {"data": f"femnist:{folder}/femnist"}
    sets = {
        "Digits": ({"data": "digits"}, list(CODECS.pieces)),
        "CICIDS2017": ({"data": f"cicids:{folder}/cicids2017/native"}, list(CODECS.pieces)),
        "FEMNIST, `mlp`": (femnist | {"model": "mlp:hidden=64"}, list(CODECS.pieces)),
        "FEMNIST, `cnn`": (femnist, ["top-k"]),
    }
    cells = {}
    for name, (common, codecs) in sets.items():
        plain, *others = watched_all([common | {"codec": codec} for codec in [None, *codecs]], seeds)
        cells[name, None] = f"{plain.accuracy.mean():.3f}"
        for codec, runs in zip(codecs, others, strict=True):
            up, both = (
                plain[keys].to_numpy().sum() / runs[keys].to_numpy().sum()
                for keys in (["bytes_up"], ["bytes_up", "bytes_down"])
            )
            cells[name, codec] = (
                f"{100 * (runs.accuracy - plain.accuracy).mean():+.1f}; {up:.1f}x; {both:.1f}x"
            )
    yield ["Codec", *sets]
    for codec in [None, *CODECS.pieces]:
        yield [f"`{codec}`" if codec else "None: accuracy", *(cells.get((name, codec), "") for name in sets)]


if __name__ == "__main__":
    print_tables(__doc__, [savings, timing, throttled], seeds=2)
