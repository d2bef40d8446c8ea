"""Sites that hang, freeze, crawl, drop out, fail, join late and leave."""

import signal
import socket
import struct
import threading
import time

import pytest
import torch
from federation import WAIT, Vector, adding, until
from proxy import Proxy
from raw import framed, vector

import fedcore


def own_loop(site, address, seconds):
    """A site as a process, which counts its tasks in its own state."""
    model = Vector()
    with fedcore.join(model, id=site, examples=10, server=address) as rounds:
        for task in rounds:
            task.state["tasks"] = task.state.get("tasks", 0) + 1
            task.report(tasks=task.state["tasks"])
            adding(1, seconds)(model, task)
    print(model.w[0].item())


@pytest.fixture
def gate():
    event = threading.Event()
    yield event
    event.set()


def test_the_timer_closes_a_round_whose_other_site_was_killed(fed):
    server = fed.serve_external(2, 3, "--quorum=1", "--deadline=2")
    alive = fed.site(1, adding(1))
    doomed = fed.fork(own_loop, 2, fed.address, 1000)
    server.says("Training with 2")
    doomed.kill()
    assert alive.result(WAIT).w.tolist() == [3, 3, 3]
    server.ends()
    assert 2 <= fed.events("round")[0]["seconds"] < 9  # the deadline, not the ten seconds of grace


@pytest.mark.parametrize("fault", ["hang", "freeze"])
def test_with_default_settings_a_stuck_site_costs_one_wait(fed, fault):
    server = fed.serve_external(3, 6)
    honest = [fed.site(1, adding(1, 0.1)), fed.site(2, adding(1, 0.1))]
    stuck = fed.fork(own_loop, 3, fed.address, 1000 if fault == "hang" else 0)
    if fault == "freeze":
        fed.reaches_round(1)
        stuck.signal(signal.SIGSTOP)
    assert all(site.result(WAIT).w.tolist() == [6, 6, 6] for site in honest)
    server.ends().says("No longer waiting for site 3")
    assert sum(event["seconds"] > 10 for event in fed.events("round")) == 1
    assert "Site 3 had little say" in server.log
    if fault == "freeze":
        stuck.signal(signal.SIGCONT)
        assert stuck.ends().output == "6.0\n"


@pytest.mark.parametrize("fused", [False, True])
def test_a_slow_site_that_is_visibly_training_is_waited_for(fed, fused):
    slow = Vector()
    slow.w.grad = -torch.ones(3)
    optimizer = torch.optim.SGD(slow.parameters(), lr=0.25, fused=fused)

    def crawl(model, task):
        for _ in range(40):
            time.sleep(0.1)
            optimizer.step()

    server = fed.serve_external(2, 1, "--patience=2")
    fed.sites([adding(0), crawl], [Vector(), slow])
    assert fed.model["w"].tolist() == [5, 5, 5]
    assert "No longer waiting" not in server.log


def test_a_slow_site_that_shows_nothing_is_named_and_then_waited_for(fed):
    server = fed.serve_external(2, 1000, "--patience=1")
    fed.site(1, adding(1, 0.02))
    fed.site(2, adding(1, 1.6))
    server.says("site 2 took .* too late")
    until(lambda: sum(update["site"] == "2" for update in fed.events("update")) >= 2)
    assert len(fed.events("late")) == len(fed.events("overdue")) == 1


def test_a_buffer_that_sites_have_left_still_advances(fed):
    fed.serve_external(4, 5, "--mode=semi-async", "--buffer=4")
    fed.sites([adding(1), *[lambda model, task: "leave"] * 3])
    assert fed.summary["updates"] == fed.summary["per_client"]["1"]["updates"] == 20


def test_sites_that_leave_by_choice_no_longer_count_towards_the_quorum(fed):
    fed.serve_external(4, 3)
    assert fed.sites([adding(1), *[lambda model, task: "leave"] * 3])[0].w.tolist() == [3, 3, 3]


def test_the_run_ends_with_one_idle_one_busy_and_one_offline_site(fed, gate):
    server = fed.serve_external(3, 3, "--mode=async", "--patience=6")
    offline = fed.fork(own_loop, 3, fed.address, 1000)
    busy = fed.site(2, lambda *_: gate.wait())
    killed = threading.Event()
    idle = fed.site(1, lambda model, task: (killed.wait(), adding(1)(model, task)))
    server.says("Training with 3")
    time.sleep(0.2)
    offline.kill()
    killed.set()
    server.ends(seconds=20)
    gate.set()  # only now, with the server gone, does the busy site look up
    assert idle.result(WAIT).w.tolist() == busy.result(WAIT).w.tolist() == fed.model["w"].tolist()


def test_built_in_training_is_dropped_for_the_final_evaluation(fed):
    options = ["--clients=2", "--mode=async", "--rounds=2", "--speeds=speeds.py:unequal", "--out=run"]
    (fed.folder / "speeds.py").write_text(
        "speeds = iter([0, 1000] * 9)\ndef unequal(random): return next(speeds)"
    )
    fed.command("bench", *options).ends()
    assert fed.summary["per_client"]["2"]["updates"] == 0
    assert fed.summary["per_client"]["2"]["accuracy"] is not None


def test_training_for_five_times_the_idle_limit_keeps_the_connection(fed):
    def spin(model, task):  # pure Python, so it competes with the network for the interpreter
        end = time.monotonic() + 10
        while time.monotonic() < end:
            pass
        adding(1)(model, task)

    fed.serve_external(1, 1, "--idle-timeout=2")
    assert fed.sites([spin])[0].w.tolist() == [1, 1, 1]
    assert not fed.events("dropped")


def test_an_upload_cut_halfway_is_sent_again_not_trained_again(fed):
    server = fed.serve_external(1, 3)
    proxy, trained = fed.closing(Proxy(fed.port)), []

    def body(model, task):
        trained.append(task.round)
        adding(1)(model, task)
        if task.round == 2:
            proxy.cut_after_bytes_up = proxy.bytes_up + 2_000_000

    final = fed.site(1, body, Vector(1_000_000), server=f"127.0.0.1:{proxy.port}").result(WAIT)
    server.ends().says("Lost site 1")
    assert trained == [1, 2, 3]
    assert (final.w == 3).all()
    assert (fed.summary["updates"], fed.summary["rejected"]) == (3, 0)


def test_a_reset_connection_is_noticed_at_once(fed):
    server = fed.serve_external(1, 1, "--idle-timeout=3600")
    site = fed.raw(1)
    reply = framed({"type": "reply", "task": site.task()["id"], "examples": 1}, vector([1, 1, 1]))
    server.signal(signal.SIGSTOP)  # so that the message and the reset are found together
    site.socket.sendall(reply)
    site.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    site.close()
    server.signal(signal.SIGCONT)
    server.says("Lost site 1")


def test_a_site_that_keeps_restarting_does_not_stall_the_round(fed):
    server = fed.serve_external(2, 1)
    honest = fed.site(1, adding(1))
    server.says("Site 1 joined")
    while (site := fed.raw(2)).task()["kind"] == "train" and not fed.events("overdue"):
        site.close()
    site.close()
    assert honest.result(WAIT).w.tolist() == [1, 1, 1]
    server.ends().says("site 2: it has lost its task 4 times")


def test_the_initial_weights_come_from_another_site_if_the_first_is_silent(fed):
    server = fed.serve_external(2, 3, "--patience=2")
    silent = fed.raw(1)
    server.says("Site 1 joined")
    other = fed.site(2, adding(1), Vector(value=7.0))
    upload = silent.receive("task")
    server.says("Training with")
    silent.send("reply", vector([100, 100, 100]), task=upload["id"], examples=10)
    assert silent.finish().tolist() == other.result(WAIT).w.tolist() == [8.5] * 3
    server.ends()


def test_a_site_that_returns_during_the_final_delivery_gets_the_model(fed):
    server = fed.serve_external(2, 1, "--patience=120")
    slow, restarted = fed.raw(1), fed.raw(2)
    for site in (slow, restarted):
        site.reply(site.task(), 1)
    assert restarted.task()["kind"] == "finish"
    restarted.send("goodbye", error="out of memory")
    assert fed.raw(2).finish().tolist() == slow.finish().tolist() == [1, 1, 1]
    server.ends()


def test_a_connection_cut_while_the_site_prepares(fed):
    (fed.folder / "net.py").write_text(
        "import os, sys, time, torch\n"
        "def build():\n"
        "    if os.environ.get('SLOW'):\n"
        "        print('building', file=sys.stderr)\n"
        "        time.sleep(2)\n"
        "    return torch.nn.Linear(64, 10)\n"
    )
    server = fed.serve("--model=net.py:build", "--clients=1", "--rounds=2")
    proxy = fed.closing(Proxy(fed.port))
    site = fed.join(1, "--model=net.py:build", f"--server=127.0.0.1:{proxy.port}", SLOW="1")
    site.says("building")
    proxy.cut()
    assert site.ends().log.count("building") == 1
    server.ends()


def test_leaving_at_once_leaves_no_connection_behind(fed):
    server = fed.serve_external(2, 1)
    for _ in range(20):
        with fedcore.join(Vector(), id=1, examples=1, server=fed.address, certs=fed.certs):
            pass
    assert fed.sites([adding(1)] * 2)[0].w.tolist() == [1, 1, 1]
    assert "joined again" not in server.log


def test_a_dead_route_is_noticed_and_a_new_connection_made(fed):
    server = fed.serve_external(1, 2, "--idle-timeout=1")
    proxy = fed.closing(Proxy(fed.port))

    def body(model, task):
        adding(1)(model, task)
        proxy.stall(3 if task.round == 1 else 0)

    assert fed.site(1, body, server=f"127.0.0.1:{proxy.port}").result(WAIT).w.tolist() == [2, 2, 2]
    server.ends().says("nothing was heard for 1 s")


def test_a_site_keeps_its_state_across_its_own_restart(fed):
    server = fed.serve_external(1, 30)
    site = fed.fork(own_loop, 1, fed.address, 0.05)
    fed.reaches_round(3)
    site.kill()
    assert fed.fork(own_loop, 1, fed.address, 0).ends().output == "30.0\n"
    server.ends()
    assert list(fed.summary["per_client"]) == ["1"]
    assert fed.summary["per_client"]["1"]["reported"] == {"tasks": 30}
    assert len(list(fed.folder.glob("runs/site-1-*/state-*.pt"))) <= 5


def test_the_state_of_a_rejected_update_is_not_built_on(fed):
    seen = []

    def body(model, task):
        seen.append(task.state.get("round"))
        task.state["round"] = task.round
        adding(torch.nan if task.round == 2 else 1)(model, task)

    fed.serve_external(1, 4)
    fed.sites([body])
    assert seen == [None, 1, 1, 3]


def test_sites_join_late_and_leave(fed, gate):
    def founder(model, task):
        if task.round == 3:
            gate.wait()
        adding(1)(model, task)

    server = fed.serve_external(2, 5)
    stayer, leaver = fed.site(1, founder), fed.site(2, lambda _, task: task.round == 2 and "leave")
    leaver.result(WAIT)
    fed.reaches_round(2)
    late = fed.site("south", adding(3))
    server.says("Site south joined")
    gate.set()
    assert late.result(WAIT).w.tolist() == stayer.result(WAIT).w.tolist() == [0.5 + 1 + 1 + 2 + 2] * 3
    server.ends().says("Site 2 left")


def test_with_a_quorum_the_run_starts_without_a_missing_site(fed):
    fed.serve_external(3, 2, "--quorum=2", "--patience=3")
    assert fed.sites([adding(1)] * 2)[0].w.tolist() == [2, 2, 2]


def test_when_too_few_remain_the_server_says_whom_it_waits_for(fed):
    server = fed.serve_external(3, 2, "--patience=1")
    alone = fed.site(1, adding(1))
    server.says("Site 1 joined")
    for site in [fed.raw("north"), fed.raw("south")]:
        server.says("Training with 3")
        site.close()
    server.says(r"Too few sites remain: 1 more update needed\. Waiting for sites north, south \(offline\)")
    assert not fed.events("round")
    assert fed.site("south", adding(3)).result(WAIT).w.tolist() == alone.result(WAIT).w.tolist() == [4, 4, 4]


def test_a_loop_that_raises_tells_the_server_why(fed):
    def body(model, task):
        raise RuntimeError("the loader ran dry at 'A. Patient'")

    server = fed.serve_external(2, 2)
    honest, failing = fed.site(1, adding(1)), fed.site(2, body)
    with pytest.raises(RuntimeError, match="Patient"):
        failing.result(WAIT)
    assert honest.result(WAIT).w.tolist() == [2, 2, 2]
    server.ends().says("site 2: its task failed with RuntimeError: the loader ran dry")
    assert "Patient" not in server.log + (fed.run / "events.jsonl").read_text()


def test_built_in_training_that_keeps_raising_reports_why_and_stops(fed):
    (fed.folder / "net.py").write_text(
        "import os, torch\n"
        "class Net(torch.nn.Linear):\n"
        "    def forward(self, x):\n"
        "        assert not (self.training and os.environ.get('BROKEN')), 'bad kernel'\n"
        "        return super().forward(x)\n"
        "def build(features, classes): return Net(features, classes)\n"
    )
    server = fed.serve("--model=net.py:build", "--rounds=6", "--patience=3")
    sound, broken = fed.join(1, "--model=net.py:build"), fed.join(2, "--model=net.py:build", BROKEN="1")
    assert "bad kernel" in broken.ends(1).log
    sound.ends()
    server.ends().says("site 2: its task failed with AssertionError: bad kernel")
    assert "final scores lack the test rows of site 2" in server.log
