"""Simulations in which the model is scored on all test rows after each round.

The live score lags, and leans towards whichever sites answer, so it cannot compare fast and slow methods.
"""

import functools
import multiprocessing
import os
from unittest import mock

import numpy as np
import pandas
import torch
from harness import staged

from fedcore.client.worker import Worker
from fedcore.completion import make_job
from fedcore.data.population import Shelf
from fedcore.launch.simulation import simulate_job
from fedcore.programs.run import Run
from fedcore.sim.devices import Devices
from fedcore.tables import Reading
from fedcore.training.objectives import objective_for

SLOW_SHARE = 0.3
SHELF = Shelf(Reading())


class Reached(BaseException):
    pass


def population_of(settings):
    shared = SHELF.open(make_job(settings))
    return shared.divide(shared.complete(settings | {"report": False}, 10))


def scorer(population, preparation):
    worker, objective = Worker(population.job, preparation), objective_for(preparation.target)
    tests = [
        worker.enrol(name, population.holding(share)).test for share, name in enumerate(population.names)
    ]
    inputs = torch.cat([rows.features(torch.arange(len(rows))) for rows in tests if len(rows)])
    labels = torch.cat([rows.labels for rows in tests])

    @torch.no_grad()
    def score(segments):
        worker.binding.load(segments)
        return (
            objective.credit(torch.cat(list(map(worker.model.eval(), inputs.split(256)))), labels)
            .mean()
            .item()
        )

    return score


def watched(settings):
    """The summary's figures, with those at `goal`. With `stop`, the run ends there and gives only those."""
    settings, found = dict(settings), {"to_goal": np.nan, "bytes_to_goal": np.nan}
    goal, stops = settings.pop("goal", None), settings.pop("stop", False)
    population, score_of = (
        population_of(settings),
        functools.cache(lambda run: scorer(population, run.preparation)),
    )

    def save(run, save=Run.save):
        if (
            goal
            and run.progress.rounds
            and np.isnan(found["to_goal"])
            and score_of(run)(run.model.segments) >= goal
        ):
            found.update(
                to_goal=run.seconds(), bytes_to_goal=sum(run.traffic().values()) - run.progress.opening_bytes
            )
            if stops:
                raise Reached
        return save(run)

    with staged() as stage, mock.patch.object(Run, "save", save):
        try:
            summary = simulate_job(population, stage.folder / "run", 1, None, lambda _: None)
        except Reached:
            return found
    devices, sites = Devices(population.job), pandas.DataFrame(summary["per_client"].values())
    order = np.argsort([devices[share].seconds_per_row for share in range(len(sites))], kind="stable")
    slow, scores = (
        sites.iloc[order[-round(SLOW_SHARE * len(sites)) :]].dropna(subset="accuracy"),
        sites.accuracy.dropna(),
    )
    return (
        summary
        | found
        | {
            "slow": np.average(slow.accuracy, weights=slow.examples),
            "worst": scores.nsmallest(len(scores) // 10).mean(),
        }
    )


def watched_all(settings, seeds):
    """Yields a data frame for each of the settings, with a row for each seed."""
    with multiprocessing.get_context("spawn").Pool(os.cpu_count()) as pool:
        runs = pool.imap(watched, [each | {"seed": seed} for each in settings for seed in range(seeds)])
        for _ in settings:
            yield pandas.DataFrame([next(runs) for _ in range(seeds)])
