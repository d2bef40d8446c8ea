"""Size, floods and a hostile server."""

import socket
import ssl
import threading
import time
from contextlib import ExitStack, suppress

import forked
import numpy as np
import psutil
import pytest
import torch
from federation import WAIT, Vector, adding, in_thread
from raw import RawServer, client_context, framed, vector
from safetensors import safe_open
from safetensors.torch import save_file

import fedcore
from fedcore.completion import make_job
from fedcore.data.dataset import dataset_of
from fedcore.identity import authority
from fedcore.net.listener import allow_open_files

MIB = 2**20


def resident(process):
    return psutil.Process(process.pid).memory_info().rss


def test_the_server_binds_to_loopback_by_default(fed):
    server = fed.serve()
    listening = [c.laddr for c in psutil.Process(server.pid).net_connections() if c.status == "LISTEN"]
    assert listening == [("127.0.0.1", fed.port)]


def test_another_protocol_version_is_refused_by_name(fed):
    fed.serve()
    site = fed.raw(1, hello=False)
    site.send("hello", protocol=2, site="1", novelty=True)
    assert "it speaks protocol 2 and the server speaks 1" in site.receive()["reason"]


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"GET / HTTP/1.1\r\n\r\n", "a frame starts with"),
        (b"\xce\x7f\xff\xff\xff", "over the limit"),
        (framed({"type": "exec"}), "malformed"),
        (framed({"type": "task", "id": 1, "kind": "finish"}), "out of turn"),
        (framed({"type": "working"}, vector([1])), "takes none"),
        (framed({"type": "reply", "task": 1}, announce=[["w", "float32", [2**40]]]), "far larger"),
        (b"\xce\0\0\0\0" * 1000, "messages a second"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_site_that_breaks_the_protocol_is_dropped_alone(fed, data, reason):
    server = fed.serve_external(2, 1)
    rude = fed.raw(1)
    rude.socket.sendall(data)
    server.says(f"Lost site 1: .*{reason}")
    assert fed.sites([adding(1)] * 2)[0].w.tolist() == [1, 1, 1]


def test_a_site_cannot_announce_an_endless_model(fed):
    fed.serve_external(1, 1)
    assert "larger than the limit" in fed.raw(1, size=2**60).receive("refusal")["reason"]


def impatient_server(*words):
    from fedcore.net import listener

    limits = listener.Limits
    listener.Limits = lambda idle: limits(idle, handshake_seconds=1, sites=1)
    forked.command(*words)


def test_the_limits_on_handshake_time_and_on_sites(fed):
    fed.serve_external(2, 1, entry=impatient_server)
    with socket.create_connection(("127.0.0.1", fed.port), timeout=WAIT) as mute:
        assert mute.recv(1) == b""
    with pytest.raises(OSError, match=r"closed|EOF|reset"):
        fed.raw(1, hello=False).receive()
    fed.raw(1)
    with pytest.raises(fedcore.FedcoreError, match="limit of 1 sites"):
        fed.site(2, adding(1)).result(WAIT)


def test_waves_of_idle_connections_neither_grow_memory_nor_keep_sites_out(fed):
    allow_open_files(4096)
    server = fed.serve_external(1, 100_000)
    fed.site(1, adding(1, 0.01), give_up=0.5)
    fed.reaches_round(1)
    outgoing = ssl.MemoryBIO()
    hello = client_context(None, fed.certs / "ca.crt").wrap_bio(ssl.MemoryBIO(), outgoing, False, "localhost")
    with suppress(OSError):
        hello.do_handshake()
    opening, levels = outgoing.read(), []
    for wave in range(10):
        with ExitStack() as stack:
            for number in range(1000):
                stack.enter_context(socket.create_connection(("127.0.0.1", fed.port))).sendall(
                    opening if number % 5 == 0 else opening[:9]
                )
            fed.raw(f"wave{wave}", ready=False).close()
            levels.append(resident(server))
    assert max(levels[5:]) < max(levels[:5]) + 20 * MIB
    assert not fed.events("dropped")
    assert len(server.log.splitlines()) - len(fed.events("round")) < 50


def test_a_site_that_stops_reading_is_dropped_while_others_proceed(fed):
    size = 8_000_000
    server = fed.serve_external(2, 2, "--idle-timeout=2", "--patience=6")
    honest = fed.site(1, adding(1), Vector(size))
    server.says("Site 1 joined")
    deaf = fed.raw(2, size=size)
    with suppress(OSError):
        while server.running:
            deaf.socket.sendall(b"\xce\0\0\0\0")
            time.sleep(0.2)
    server.ends().says("Lost site 2: it read nothing for 2 s")
    assert (honest.result(WAIT).w == 2).all()


def crowd(address, sites, size):
    def member(site):
        with fedcore.join(model := Vector(size), id=site, examples=1, server=address) as rounds:
            for task in rounds:
                adding(1)(model, task)

    for future in [in_thread(member, site) for site in sites]:
        future.result()


def peak(process):
    highest = 0
    with suppress(psutil.Error):
        while process.running:
            highest = max(highest, resident(process))
            time.sleep(0.01)
    process.ends()
    return highest


def test_server_memory_is_flat_over_rounds(fed):
    server = fed.serve_external(10, 101)
    fed.fork(crowd, fed.address, range(1, 11), 250_000)
    fed.reaches_round(20)
    early = resident(server)
    assert peak(server) < early + 40 * MIB  # a leak of one model a round would be 80
    assert (fed.model["w"] == 101).all()


@pytest.mark.alone
def test_server_memory_is_flat_over_sites(fed):
    peaks = []
    for sites in (10, 100):
        server = fed.serve_external(sites, 2)
        fed.fork(crowd, fed.address, range(1, sites + 1), 2_000_000)
        peaks.append(peak(server))
        fed.run.rename(fed.folder / f"run{sites}")
    assert peaks[1] < peaks[0] + 200 * MIB  # keeping 90 more updates would add 690


def test_stalled_uploads_do_not_block_the_others(fed):
    size, go = 10_000_000, threading.Event()
    save_file({"w": torch.zeros(size)}, fed.folder / "init.safetensors")
    server = fed.serve_external(4, 1, "--init=init.safetensors", "--buffer=2", "--patience=12")
    slow = [fed.raw(name, size=size) for name in ("north", "south")]

    def body(step):
        return lambda model, task: (go.wait(), adding(step)(model, task))

    sites = [fed.site(number, body(number), Vector(size)) for number in (1, 2)]
    for site in slow:  # they take all the credit, and sit on it
        site.send("reply", announce=[["trainable.float32", "float32", [size]]], task=site.task()["id"])
    go.set()
    assert all((site.result(WAIT).w == 1.5).all() for site in sites)
    server.ends()
    assert not fed.events("dropped")


def test_a_deadline_does_not_punish_a_site_that_the_server_kept_waiting(fed):
    (fed.folder / "slow.py").write_text(
        "import time\nfrom fedcore.aggregation import FedAvg\n"
        "class Slow(FedAvg):\n    def add(self, update):\n"
        "        time.sleep(2)\n        super().add(update)\n"
    )
    fed.serve_external(5, 1, "--aggregator=slow.py:Slow", "--deadline=5", "--quorum=1")
    fed.sites([adding(1)] * 5, [Vector(6_000_000) for _ in range(5)])
    assert fed.summary["updates"] == 5


def big_site(address, size, frozen):
    model = Vector(3 if frozen else size)
    if frozen:
        model.frozen = Vector(size, 2.0).requires_grad_(False)
    with fedcore.join(model, id=1, examples=1, server=address) as rounds:
        for task in rounds:
            adding(1)(model, task)
    print(model.w.min().item(), model.w.max().item())


@pytest.mark.parametrize(
    ("size", "frozen"), [(150_000_000, False), pytest.param(1_100_000_000, True, marks=pytest.mark.slow)]
)
@pytest.mark.alone
def test_a_huge_tensor_travels_while_heartbeats_go_on(fed, size, frozen):
    server = fed.serve_external(1, 1, "--idle-timeout=3")
    assert fed.fork(big_site, fed.address, size, frozen).ends(seconds=170).output == "1.0 1.0\n"
    server.ends()
    assert not fed.events("dropped")
    with safe_open(fed.run / "model.safetensors", "pt") as file:
        assert file.get_slice("frozen.w" if frozen else "w")[size - 2 :].tolist() == [1 + frozen] * 2
    for path in fed.run.glob("*.safetensors"):
        path.unlink()


@pytest.fixture
def hostile(fed):
    authority.init(fed.certs)
    server = fed.closing(RawServer(fed.certs))
    fed.port = server.port
    return server


@pytest.mark.parametrize("option", ["model", "local", "partition"])
def test_a_site_runs_no_file_that_the_server_names(fed, hostile, option):
    (fed.folder / "evil.py").write_text("open('owned', 'w')\ndef f(): pass")
    site = fed.join(1)
    fed.closing(hostile.welcome(make_job({option: "evil.py:f"}).model_dump()))
    assert "runs no file that its server names" in site.ends(2).log
    assert not (fed.folder / "owned").exists()


def test_a_site_reads_no_file_that_the_server_names(fed, hostile):
    (fed.folder / "secret.csv").write_text("a,b\n1,2\n")
    site = fed.join(1)
    job = make_job({"data": "secret.csv", "target": "b"}).model_dump()
    line = fed.closing(hostile.welcome(job, question="outline"))
    assert "Join with --data" in line.receive("goodbye")["error"]
    site.ends(2)


def test_a_site_writes_nowhere_that_the_server_names(fed, hostile):
    site = fed.join(1)
    fed.closing(hostile.welcome(make_job({}).model_dump(), run="../../../../tmp/x"))
    assert "broke the protocol" in site.ends(1).log


def test_a_site_allocates_only_what_its_own_model_needs(fed, hostile):
    site = fed.site(1, adding(1))
    line = fed.closing(hostile.welcome(make_job({"model": "external"}).model_dump()))
    line.receive("ready")
    line.send("task", announce=[["trainable.float32", "float32", [2**40]]], id=1, kind="train")
    with pytest.raises(fedcore.FedcoreError, match="do not fit this site's model"):
        site.result(WAIT)


def test_only_weights_and_sums_leave_a_site(fed, hostile):
    fed.join(1)
    preparation = dataset_of("digits").preparation.model_dump()
    line = fed.closing(hostile.welcome(make_job({"model": "linear"}).model_dump(), preparation=preparation))
    assert line.receive("ready").keys() == {
        "type",
        "entries",
        "frozen_digest",
        "examples",
        "holding",
        "resources",
        "shares_rows",
        "tensors",
    }
    shapes = {}
    for number, kind in enumerate(["train", "evaluate"]):
        line.send("task", vector(np.zeros(650)), id=number, kind=kind)
        reply = line.receive("reply")
        shapes |= {name: array.shape for name, array in reply.pop("tensors").items()}
        assert reply.keys() == {
            "type",
            "task",
            "examples",
            "metrics",
            "validation",
            "seconds",
        } - ({"examples", "metrics", "validation"} if kind == "evaluate" else set())
        assert reply.get("metrics", {}).keys() <= {"loss", "loss_rms", "first_loss", "peak_loss", "accuracy"}
    assert shapes == {"trainable.float32": (650,), "confusion": (10, 10), "ranks": (10, 2, 200)}
