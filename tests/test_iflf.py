"""IFLF's adaptation, and the baselines that it is compared with."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from federation import adding
from safetensors.torch import load_file
from test_aggregation import combined, update

from fedcore.aggregation import MODULATIONS, SERVER_STEPS
from fedcore.errors import BadUpdate, Diverged


def test_a_site_under_the_threshold_has_no_say_whatever_the_task():
    for score in ("accuracy", "r2", "c_index"):
        sites = [update(n, [1.0, 1.0], metrics={score: value}) for n, value in enumerate([0.9, 0.6, 0.4])]
        assert list(combined("iflf:threshold=0.5", sites).shares.values()) == pytest.approx([0.6, 0.4, 0])
    assert list(combined("iflf:threshold=1", sites).shares.values()) == pytest.approx([1 / 3] * 3)


@pytest.mark.parametrize("name", ["yogi", "adagrad"])
def test_the_adaptive_steps_match_their_recurrences(name):
    step, weights = SERVER_STEPS.build(f"{name}:lr=0.1"), torch.zeros(1)
    mean = square = expected = 0.0
    for delta in (3.0, -0.1, 0.2, 0.01):
        weights = step.apply(weights, torch.tensor([delta]))
        if name == "yogi":
            mean, square = 0.9 * mean + 0.1 * delta, square - 0.01 * delta**2 * np.sign(square - delta**2)
        else:
            mean, square = delta, square + delta**2
        expected += 0.1 * mean / (math.sqrt(square) + 1e-3)
    assert weights.item() == pytest.approx(expected, rel=1e-6)


def window(modulation, spread, loss=1.0, peaks=(1, 1, 1, 1)):
    for site, (sign, peak) in enumerate(zip((1, -1, 1, -1), peaks, strict=True)):
        metrics = {"loss": loss, "first_loss": loss, "peak_loss": peak}
        modulation.add(update(site, [5 + sign * spread], metrics=metrics, rate=modulation.rate))
    modulation.close(4)
    return modulation.rate


def test_the_rate_follows_the_variance_and_the_loss_against_their_baselines():
    modulation = MODULATIONS.build("variance")
    assert [window(modulation, 2) for _ in range(3)] == [1, 1, 1]
    assert window(modulation, 4) == pytest.approx(1 / math.sqrt(16 / 4 / 2.5))
    assert window(modulation, 1) == 1
    assert window(modulation, 1, loss=4) == pytest.approx(1 / math.sqrt(4 / 2.5))


def test_only_a_majority_of_unstable_sites_lowers_the_rate_for_good():
    modulation = MODULATIONS.build("variance")
    assert window(modulation, 1, peaks=(9, 1, 1, 1)) == 1
    for _ in range(20):
        modulation.diverged("broken", 1.0, cohort=4)
    assert window(modulation, 1) == 1
    with pytest.raises(Diverged):
        window(modulation, 1, peaks=(9, 9, 9, 1))
    with pytest.raises(BadUpdate, match="proved too high"):
        modulation.add(update(1, [0.0], rate=1.0))
    restored = MODULATIONS.build("variance")
    restored.state.update(modulation.state)
    assert window(restored, 1) == 0.25


@pytest.mark.parametrize("mode", ["sync", "semi-async"])
def test_modulation_keeps_training_alive_where_fedavg_diverges(simulate, mode):
    result = simulate(method=["fedavg", "iflf"], mode=mode, lr=[5, 1e4], explain=False, rounds=30, workers=1)
    assert (result.runs.accuracy[result.runs.method == "fedavg"] < 0.3).all()
    assert (result.runs.accuracy[result.runs.method == "iflf"] > 0.9).all()
    assert result.rounds[result.rounds.method == "iflf"].groupby("lr").own_lr.last().max() < 1


def test_iflf_costs_little_on_clean_data_and_withstands_flipped_updates(simulate):
    options = {"method": ["fedavg", "iflf"], "explain": False, "seeds": 3, "workers": 1}
    plain, ours = simulate(**options).table.accuracy
    assert ours > plain - 0.005
    plain, ours = simulate(
        partition="dirichlet:alpha=0.1", attack="sign-flip:share=0.3", **options
    ).table.accuracy
    assert ours > plain + 0.1


def test_a_loop_of_ones_own_is_told_the_rate(fed):
    def body(model, task):
        rates.append(task.lr)
        adding(math.nan if task.lr > 0.1 else 1)(model, task)

    rates = []
    fed.serve_external(3, 4, "--method=iflf", "--lr=1")
    fed.sites([body] * 3)
    assert sorted(set(rates)) == [1 / 16, 1 / 4, 1]
    assert fed.model["w"].tolist() == [2, 2, 2]


@pytest.mark.parametrize("model", ["mlp", "cnn"])
def test_fedprox_uses_the_partial_work_that_fedavg_drops(simulate, model):
    options = {"clients": 4, "partition": "iid", "rounds": 1, "quorum": 1, "epochs": 4, "model": model}
    Path("trace.csv").write_text("seconds_per_row\n0.0001\n0.0001\n0.0001\n0.002\n")
    plain, prox = (
        simulate(method=m, trace="trace.csv", deadline=1, **options) for m in ("fedavg", "fedprox")
    )
    assert (plain.summary["updates"], prox.summary["updates"]) == (3, 4)
    slow = prox.events("update").set_index("site").loc["4"]
    assert slow.work == pytest.approx(0.8 / (0.002 * slow.examples * 4), abs=0.002)
    assert slow.seconds == pytest.approx(0.8)


def test_half_the_work_is_half_the_epochs(simulate):
    options = {"clients": 1, "rounds": 1, "speeds": "equal:seconds=0.001", "method": "fedprox"}
    short = simulate(epochs=2, **options).summary
    cut = simulate(epochs=4, deadline=short["virtual_seconds"] / 0.8, **options).summary
    torch.testing.assert_close(*(load_file(f"{run['folder']}/model.safetensors") for run in (short, cut)))


def test_a_real_site_stops_by_the_clock(fed):
    options = "--method=fedprox --deadline=2 --epochs=100000 --rounds=2 --clients=2 --speeds=equal:seconds=0"
    summary = json.loads(fed.command("bench", "--json", "--no-report", *options.split()).ends().output)
    assert (summary["updates"], summary["late"]) == (4, 0)
    assert summary["accuracy"] > 0.8
