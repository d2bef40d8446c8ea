"""The three modes, with the order of arrival under the test's control."""

import math
import threading
import time
from collections import Counter

import pytest
from federation import WAIT, adding, until
from safetensors.torch import load_file


def seated(fed, count):
    """Raw sites, each with its first task."""
    sites = [fed.raw(number + 1) for number in range(count)]
    return sites, [site.task() for site in sites]


def start_of(task):
    return float(task["tensors"]["trainable.float32"][0])


def test_sync_is_exactly_fedavg(fed):
    fed.serve_external(3, 4)
    finals = fed.sites([adding(1), adding(2), adding(4)], examples=[10, 30, 60])
    assert fed.model["w"].tolist() == pytest.approx([4 * 3.1] * 3)
    assert all(final.w.tolist() == fed.model["w"].tolist() for final in finals)
    assert (fed.summary["rounds"], fed.summary["updates"], fed.summary["rejected"]) == (4, 12, 0)


def test_partial_participation_draws_a_new_cohort_each_round(fed):
    fed.serve_external(5, 20, "--per-round=2")
    fed.sites([adding(1)] * 5)
    updates = fed.events("update")
    assert Counter(update["version"] for update in updates) == dict.fromkeys(range(1, 21), 2)
    assert len({update["site"] for update in updates}) == 5


def test_over_selection_takes_the_first_replies_and_drops_the_straggler(fed):
    server = fed.serve_external(3, 2, "--buffer=2")
    (a, b, c), tasks = seated(fed, 3)
    a.reply(tasks[0], 1)
    b.reply(tasks[1], 3)
    fed.reaches_round(1)
    c.reply(tasks[2], 100)
    until(lambda: fed.events("late"))
    a.reply(a.task(), 1)
    b.reply(b.task(), 1)
    assert [site.finish()[0] for site in (a, b, c)] == [3, 3, 3]
    server.ends()
    assert (fed.summary["late"], fed.summary["rejected"]) == (1, 0)


def test_a_deadline_does_not_close_a_round_below_its_quorum(fed):
    server = fed.serve_external(3, 1, "--quorum=2", "--deadline=0.2", "--patience=60")
    (a, b, _), tasks = seated(fed, 3)
    a.reply(tasks[0], 1)
    time.sleep(1)
    assert not fed.events("round")
    b.reply(tasks[1], 3)
    assert a.finish()[0] == 2
    server.says("deadline without site 3")


@pytest.mark.parametrize(
    ("staleness", "discount"),
    [("constant", 1), ("polynomial:a=0.5", 3**-0.5), ("hinge:a=3,b=1", 1 / 4)],
)
def test_async_is_fedasync(fed, staleness, discount):
    fed.serve_external(2, 2, "--mode=async", "--server-step=mix:alpha=0.5", "--staleness", staleness)
    (fast, slow), tasks = seated(fed, 2)
    fast.reply(tasks[0], 4)
    task = fast.task()
    assert start_of(task) == 2
    fast.reply(task, 4)
    assert start_of(fast.task()) == 4
    slow.reply(tasks[1], 10)  # a model of 10, from two versions ago
    alpha = 0.5 * discount
    assert start_of(slow.task()) == pytest.approx((1 - alpha) * 4 + alpha * 10)


def test_semi_async_is_fedbuff(fed):
    fed.serve_external(3, 5, "--method=fedbuff", "--buffer=2", "--server-step=sgd:lr=2")
    (a, b, c), tasks = seated(fed, 3)
    a.reply(tasks[0], 1, examples=500)
    b.reply(tasks[1], 2)
    task = a.task()
    assert start_of(task) == 2 * (1 + 2) / 2
    a.reply(task, 4)
    c.reply(tasks[2], 8)  # a change of 8, from one version ago
    assert start_of(a.task()) == pytest.approx(3 + 2 * (4 + 8 / math.sqrt(2)) / 2)


def test_equal_updates_give_the_same_step_from_one_version_or_from_three(fed):
    fed.serve_external(5, 10, "--mode=semi-async", "--buffer=3", "--staleness=constant")
    fed.sites([adding(1, seconds=0.01 * number) for number in range(5)])
    updates = fed.events("update")
    assert len({update["staleness"] for update in updates}) >= 3
    assert fed.model["w"][0] == updates[-1]["version"] == math.ceil(50 / 3)


def test_a_time_window_aggregates_what_has_arrived_and_carries_the_rest(fed):
    fed.serve_external(3, 5, "--mode=semi-async", "--deadline=0.3", "--aggregator=fedavg")
    (a, _, c), tasks = seated(fed, 3)
    a.reply(tasks[0], 1)
    assert start_of(a.task()) == 1
    c.reply(tasks[2], 2)
    assert start_of(c.task()) == pytest.approx(1 + 2 / math.sqrt(2))


def test_updates_beyond_the_staleness_limit_are_discarded(fed):
    fed.serve_external(2, 5, "--mode=async", "--max-staleness=0")
    (fast, slow), tasks = seated(fed, 2)
    fast.reply(tasks[0], 1)
    present = start_of(fast.task())
    slow.reply(tasks[1], 100)
    assert start_of(slow.task()) == present


def test_a_full_buffer_is_sync(fed):
    for mode in ("sync", "semi-async"):
        job = ["--clients=3", "--rounds=4", "--buffer=3", "--aggregator=fedavg", "--no-report"]
        fed.command("bench", *job, "--mode", mode, "--out", mode).ends()
    sync, buffered = (fed.folder / mode / "model.safetensors" for mode in ("sync", "semi-async"))
    assert all(load_file(buffered)[name].equal(tensor) for name, tensor in load_file(sync).items())


def test_async_keeps_to_its_concurrency_and_no_site_holds_two_tasks(fed):
    busy, most, lock = set(), [], threading.Lock()

    def body(model, task):
        with lock:
            assert id(model) not in busy
            busy.add(id(model))
            most.append(len(busy))
        adding(1, seconds=0.05)(model, task)
        with lock:
            busy.remove(id(model))

    fed.serve_external(10, 10, "--mode=async", "--per-round=8")
    fed.sites([body] * 10)
    assert 2 <= max(most) <= 8
    assert (fed.summary["updates"], fed.summary["rejected"]) == (80, 0)


def test_a_fast_site_cannot_fill_a_robust_rules_buffer(fed):
    fed.serve_external(3, 4, "--mode=semi-async", "--aggregator=median", "--staleness=constant")
    fed.sites([adding(1, seconds=0.03), adding(1, seconds=0.03), adding(-1000)])
    assert fed.model["w"].tolist() == [4, 4, 4]


@pytest.mark.parametrize("mode", ["sync", "semi-async"])
def test_a_users_rule_from_a_file(fed, mode):
    (fed.folder / "rules.py").write_text("def largest(updates, scale):\n    return scale * updates.amax(0)\n")
    fed.serve_external(3, 2, "--mode", mode, "--aggregator=rules.py:largest:scale=0.5")
    fed.sites([adding(1), adding(8), adding(2)])
    assert fed.model["w"].tolist() == [8, 8, 8]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("updates", "one value for each column"),
        ("1 / 0", "raised ZeroDivisionError: division by zero (line 2)"),
    ],
)
def test_a_broken_rule_stops_the_run_with_its_cause(fed, body, message):
    (fed.folder / "rules.py").write_text(f"def rule(updates):\n    return {body}\n")
    server = fed.serve_external(1, 1, "--aggregator=rules.py:rule")
    fed.site(1, adding(1), give_up=1)
    assert message in server.ends(1).log


def test_iflf_weighs_by_the_accuracy_that_a_loop_reports(fed):
    def site(step, accuracy):
        return lambda model, task: (adding(step)(model, task), task.report(accuracy=accuracy, loss=step))

    fed.serve_external(2, 1, "--aggregator=iflf")
    fed.sites([site(1, 0.9), site(2, 0.3)])
    assert fed.model["w"][0] == pytest.approx(0.75 * 1 + 0.25 * 2)
    assert fed.events("round")[0]["loss"] == 1.5
    assert fed.events("round")[0]["accuracy"] == pytest.approx(0.6)
    assert fed.summary["per_client"]["2"]["reported"] == {"accuracy": 0.3, "loss": 2}


def test_the_standard_event_loop_works_at_both_ends(fed):
    server = fed.serve("--rounds=3", "--model=mlp:hidden=8000", FEDCORE_LOOP="asyncio")
    sites = [fed.join(1, FEDCORE_LOOP="asyncio"), fed.join(2)]
    for process in (server, *sites):
        process.ends(seconds=WAIT)
    assert fed.summary["updates"] == 6
    assert fed.summary["accuracy"] > 0.5
