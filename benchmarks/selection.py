"""Selectors: how well they train, how fast they choose, and two published orderings.

.venv/bin/python benchmarks/selection.py DATA_FOLDER [training] [choosing] [published] [--seeds 2]
"""

import statistics
import time

import numpy as np
import pandas
import torch
from harness import HERE, print_tables, simulated, spread, staged

import fedcore
from fedcore.data.population import SharedSet
from fedcore.job import make_job
from fedcore.preparing.encoding import encode_holding
from fedcore.selection import SELECTORS, Candidates, Site
from fedcore.tables import Reading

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


def training(folder, seeds):
    yield [
        "Selector",
        "Seconds to 0.75",
        "Sooner than random",
        "Accuracy",
        "Worst tenth of sites",
        "Even turns",
        "MB up",
    ]
    settings = {
        "data": f"femnist:{folder}/femnist",
        "model": "mlp",
        "goal": 0.75,
        "seeds": seeds,
        "volunteers": 0.01,
    }
    for change, selectors in ((None, COMPARED), (50, CHANGING)):
        first = None
        for selector in selectors:
            result = simulated(selector=selector, speed_change=change, **settings)
            runs, sites = result.runs, result.per_client.dropna(subset="accuracy")
            seconds = runs.time_to_goal.astype(float).mean(skipna=False)
            first = first or seconds
            yield [
                f"`{selector}`" + ", speeds change" * bool(change),
                spread(runs.time_to_goal, "{:.2f}"),
                "" if np.isnan(seconds) else f"{first / seconds:.1f}x",
                spread(runs.accuracy),
                f"{sites.accuracy.nsmallest(len(sites) // 10).mean():.3f}",
                f"{runs.participation.mean():.2f}",
                f"{runs.bytes_up.mean() / 1e6:,.0f}",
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
    model, job = fedcore.load(summary["folder"]), make_job(summary["job"])
    holdings = map(SharedSet(job, Reading()).divide(job).holding, range(job.clients))
    rows = [encode_holding(holding, model.preparation, None)[0] for holding in holdings]
    outputs = model.module(torch.cat([own.inputs for own in rows]))
    return torch.nn.functional.cross_entropy(outputs, torch.cat([own.labels for own in rows])).item()


if __name__ == "__main__":
    print_tables(__doc__, [training, choosing, published], seeds=2)
