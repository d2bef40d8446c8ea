"""Selectors: how well they train, how fast they choose, and two published orderings.

.venv/bin/python benchmarks/selection.py DATA_FOLDER [training] [choosing] [published] [--seeds 2]
"""

import multiprocessing
import os
import statistics
import time

import numpy as np
import pandas
import torch
from harness import HERE, print_tables, simulated, spread, staged

import fedcore
from fedcore.aggregation.server_step import SERVER_STEPS, Sgd
from fedcore.data.population import SharedSet
from fedcore.job import make_job
from fedcore.models import Binding
from fedcore.preparing.encoding import encode_holding
from fedcore.selection import SELECTORS, Candidates, Site
from fedcore.tables import Reading

GOAL = 0.75
COMPARED = [name for name in SELECTORS.pieces if name not in ("full", "first")]
CHANGING = ["random", "oort", "balanced"]
RANKING = [
    "active",
    "power-of-choice:loss=last",
    "ucb",
    "oort",
    "pyramid",
    "tifl",
    "trust",
    "ddqn",
    "stackelberg",
    "balanced",
]


@SERVER_STEPS.register("watched")
class Watched(Sgd):
    """The default step, which also scores each new model. The live score would depend on who is chosen."""

    watch = None

    def apply(self, weights, delta):
        Watched.watch(weights := super().apply(weights, delta))
        return weights


def rows_of(summary, fold):
    """The saved model, and every site's inputs and labels of one fold: 0 for training, 2 for test."""
    model, job = fedcore.load(summary["folder"]), make_job(summary["job"])
    holdings = map(SharedSet(job, Reading()).divide(job).holding, range(job.clients))
    rows = [encode_holding(holding, model.preparation, None)[fold] for holding in holdings]
    return model.module, torch.cat([own.flat() for own in rows]), torch.cat([own.labels for own in rows])


def one_seed(folder, seed):
    settings = {"data": f"femnist:{folder}/femnist", "model": "mlp", "seed": seed, "volunteers": 0.01}
    settings |= {"workers": 1, "report": False}

    @torch.no_grad()
    def watch(weights):
        if max(scores, default=0) < GOAL:
            binding.load({"trainable.float32": weights})
            scores.append((model(inputs).argmax(dim=1) == labels).float().mean().item())

    with staged() as stage:
        model, inputs, labels = rows_of(
            fedcore.simulate(rounds=1, out=stage.folder / "first", **settings).summary, 2
        )
    binding, Watched.watch, runs = Binding(model), watch, []
    for change, selector in [*((None, name) for name in COMPARED), *((50, name) for name in CHANGING)]:
        scores = []
        with staged() as stage:
            options = {"selector": selector, "speed_change": change, "server_step": "watched:momentum=0.9"}
            result = fedcore.simulate(out=stage.folder / "run", **options, **settings)
            seconds = result.rounds.time[len(scores) - 1] if scores[-1] >= GOAL else None
        sites = result.per_client.accuracy.dropna()
        found = {
            "change": bool(change),
            "selector": selector,
            "to_goal": seconds,
            "worst": sites.nsmallest(len(sites) // 10).mean(),
        }
        runs.append(result.runs.assign(**found))
    return pandas.concat(runs)


def training(folder, seeds):
    yield [
        "Selector",
        f"Seconds to {GOAL}",
        "Sooner than random",
        "Accuracy",
        "Worst tenth of sites",
        "Even turns",
        "MB up",
    ]
    with multiprocessing.get_context("spawn").Pool(min(seeds, os.cpu_count())) as pool:
        runs = pandas.concat(pool.starmap(one_seed, [(folder, seed) for seed in range(seeds)]))
    for (change, selector), own in runs.groupby(["change", "selector"], sort=False):
        seconds = own.to_goal.astype(float).mean(skipna=False)
        random = runs[(runs.change == change) & (runs.selector == "random")].to_goal.mean()
        yield [
            f"`{selector}`" + ", speeds change" * bool(change),
            spread(own.to_goal, "{:.2f}"),
            "" if np.isnan(seconds) else f"{random / seconds:.1f}x",
            spread(own.accuracy),
            f"{own.worst.mean():.3f}",
            f"{own.participation.mean():.2f}",
            f"{own.bytes_up.mean() / 1e6:,.0f}",
        ]


def choosing(*_):
    """1,000 of 100,000, with the records of the last 1,000 to be taken in each time."""
    yield [f"`{name.partition(':')[0]}`" for name in RANKING]
    random, job, times = np.random.default_rng(0), make_job({"clients": 100_000, "per_round": 1000}), []
    for name in RANKING:
        candidates, selector, seconds = Candidates(), SELECTORS.build(name), []
        selector.check(job)
        for number, (loss, took, rows) in enumerate(random.lognormal(size=(job.clients, 3)).tolist()):
            history = {
                "turns": 1,
                "updates": 1,
                "last_round": 1,
                "seconds": took,
                "metrics": {"loss": loss, "length": loss},
            }
            candidates.add(
                Site(str(number), number, number, int(100 * rows), **history if number % 4 else {})
            )
        for candidates.round in range(2, 12):
            began = time.perf_counter()
            chosen = selector.choose(candidates, job.per_round, random)
            seconds.append(time.perf_counter() - began)
            for site in chosen:
                site.metrics = {"loss": 1.0, "length": 1.0}
                candidates.add(site)
            selector.learn(chosen)
        times.append(f"{1000 * statistics.median(seconds):.0f} ms")
    yield times


def published(_, seeds):
    """On Synthetic(1, 1) with 30 clients. Each seed is another draw of the data."""
    yield ["Setting", "Measure", "Here", "Published"]
    common = {"data": "synthetic", "clients": 30, "seeds": seeds, "speeds": "equal"}
    stragglers = {
        "per_round": 10,
        "epochs": 20,
        "batch_size": 10,
        "lr": 0.01,
        "rounds": 200,
        "dropout": 0.9,
        "quorum": 1,
    }
    for method, local, figure in (("fedavg", "plain", "0.55"), ("fedprox", "prox:mu=1", "0.70")):
        runs = simulated(method=method, local=local, **common, **stragglers).runs
        yield [f"`{method}`, 90% stragglers", "Test accuracy", spread(runs.accuracy), figure]
    for rounds, figures in ((100, ("0.85", "0.70", "0.66")), (800, ("0.51", "0.55", "0.60"))):
        for d, figure in zip((3, 6, 30), figures, strict=True):
            options = {
                "selector": f"{HERE}/power_of_choice.py:ThirtySteps:d={d}",
                "modulation": f"{HERE}/power_of_choice.py:Halving",
            }
            with staged() as stage:
                result = fedcore.simulate(
                    out=stage.folder / "runs",
                    report=False,
                    rounds=rounds,
                    per_round=3,
                    epochs=1,
                    batch_size=50,
                    lr=0.05,
                    **options,
                    **common,
                )
                losses = pandas.Series(map(training_loss, result.summaries))
            yield [
                f"`power-of-choice:d={d}`" + ", which is random" * (d == 3),
                f"Loss at round {rounds}",
                spread(losses),
                figure,
            ]


def training_loss(summary):
    model, inputs, labels = rows_of(summary, 0)
    return torch.nn.functional.cross_entropy(model(inputs), labels).item()


if __name__ == "__main__":
    print_tables(__doc__, [training, choosing, published], seeds=2)
