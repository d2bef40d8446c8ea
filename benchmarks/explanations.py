"""Federated SHAP beside SHAP on the pooled training rows, with those rows as its background.

.venv/bin/python benchmarks/explanations.py DATA_FOLDER
"""

import sys
import time

import numpy as np
import torch
from accuracy import SETS
from harness import markdown, staged
from scipy.stats import spearmanr

import fedcore
from fedcore.completion import make_job
from fedcore.data.population import SharedSet
from fedcore.explain.games import players_of
from fedcore.preparing.encoding import encode_holding
from fedcore.tables import Reading
from fedcore.training.objectives import objective_for

ROWS, ORDERS = 500, 60


@torch.no_grad()
def pooled_importance(model, inputs):
    """By the definition: features join in a random order, each replacing that of a random other row."""
    objective, widths = objective_for(model.preparation.target), list(players_of(model.preparation).values())
    columns, gains = torch.arange(sum(widths)).split(widths), 0
    for _ in range(ORDERS):
        mixed, own = (
            inputs[torch.randperm(len(inputs))],
            torch.zeros(len(widths), len(inputs), model.preparation.outputs),
        )
        before = objective.explained(model.module(mixed))
        for player in torch.randperm(len(widths)):
            mixed[:, columns[player]] = inputs[:, columns[player]]
            after = objective.explained(model.module(mixed))
            own[player], before = after - before, after
        gains += own
    return (gains / ORDERS).abs().mean(dim=(1, 2))


def rows(folder):
    yield [
        "Set",
        "Features",
        "Spearman with pooled SHAP",
        "With LIME: Spearman",
        "Five strongest shared",
        "Seconds",
    ]
    for name in ("heart", "tcga", "penguins", "loans", "cicids", "digits"):
        data, settings = SETS.get(name, (name, {}))
        moments = []
        with staged() as stage:
            for explain in (False, True):
                moments.append(time.monotonic())
                options = {"out": stage.folder / str(explain), "explain": explain, "report": False}
                summary = fedcore.simulate(data=data.format(folder), **options, **settings).summary
            seconds, model = time.monotonic() - 2 * moments[1] + moments[0], fedcore.load(summary["folder"])
        job = make_job(summary["job"])
        holdings = map(SharedSet(job, Reading()).divide(job).holding, range(job.clients))
        inputs = torch.cat(
            [encode_holding(h, model.preparation, np.random.default_rng(0))[0].inputs for h in holdings]
        )
        pooled = pooled_importance(model, inputs[torch.randperm(len(inputs))[:ROWS]])
        ours, lime = (
            [summary["importance"][n] for n in players_of(model.preparation)],
            summary["shap_lime_agreement"],
        )
        figures = f"{spearmanr(pooled, ours)[0]:.3f}", f"{lime['spearman']:.2f}", f"{lime['top_shared']:.0%}"
        yield [name, str(len(ours)), *figures, f"{seconds:.1f}"]


if __name__ == "__main__":
    torch.manual_seed(0)
    markdown(rows(sys.argv[1]))
