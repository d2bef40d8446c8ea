"""Selectors: how well they train, how fast they choose, and two published orderings.

.venv/bin/python benchmarks/selection.py DATA_FOLDER [training] [choosing] [published] [--seeds 2]
"""

import statistics
import time

import numpy as np
import pandas
import torch
from harness import HERE, print_tables, simulated, spread, staged
from watching import watched_all

import fedcore
from fedcore.completion import make_job
from fedcore.data.population import SharedSet
from fedcore.preparing.encoding import encode_holding
from fedcore.selection import SELECTORS, Candidates, Site
from fedcore.tables import Reading

GOAL = 0.75
PACING = ("semisync", "by-delay", "safa", "fedat", "compass")  # asynchrony.py has these
COMPARED = [name for name in SELECTORS.pieces if name not in ("full", "first", *PACING)]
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


def rows_of(summary, fold):
    """The saved model, and every site's inputs and labels of one fold: 0 for training, 2 for test."""
    model, job = fedcore.load(summary["folder"]), make_job(summary["job"])
    holdings = map(SharedSet(job, Reading()).divide(job).holding, range(job.clients))
    rows = [encode_holding(holding, model.preparation, None)[fold] for holding in holdings]
    return model.module, torch.cat([own.flat() for own in rows]), torch.cat([own.labels for own in rows])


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
    common = {"data": f"femnist:{folder}/femnist", "model": "mlp", "volunteers": 0.01, "goal": GOAL}
    cells = [*((None, name) for name in COMPARED), *((50, name) for name in CHANGING)]
    frames = watched_all(
        [common | {"speed_change": change, "selector": name} for change, name in cells], seeds
    )
    runs = pandas.concat(
        own.assign(change=bool(change), selector=name)
        for (change, name), own in zip(cells, frames, strict=True)
    )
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
