"""Selectors that ask each site once how many rows it has of each class."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from fedcore.errors import BadUpdate, Refused
from fedcore.job import Job
from fedcore.layout import Tensors
from fedcore.messages import Reply
from fedcore.pieces import Share
from fedcore.preparation import Preparation
from fedcore.selection.candidates import Candidates, Floats, Places, filled, median_of
from fedcore.selection.draws import Random
from fedcore.selection.selector import SELECTORS, Question, Selector
from fedcore.selection.site import Site
from fedcore.wire.frames import TensorSpec

MOST_CLUSTERED = 5000  # OPTICS compares all pairs


class KnowsLabels(Selector):
    asks = True

    def prepare(self, preparation: Preparation) -> None:
        if not preparation.target.classes:
            raise Refused(f"--selector {self.job.selector} needs classes. Choose another, such as oort.")
        self.preparation = preparation

    def histograms(self, numbers: Places) -> Floats:
        """The whole table, with a row for each of these sites. It is zero for a site that has not told."""
        classes = self.preparation.outputs
        return self.by_site("histograms", 0, (numbers + 1) * classes - 1).reshape(-1, classes)

    def questions(self, candidates: Candidates, count: int, random: Random) -> Iterator[Sequence[Question]]:
        asked = self.by_site("asked", 0, numbers := candidates.numbers)
        new = candidates.at(np.flatnonzero(asked[numbers] == 0))
        asked[numbers] = 1
        expect = {"counts": TensorSpec("int64", (self.preparation.outputs,))}
        yield [Question(site, "labels", expect=expect) for site in new]

    def heard(self, question: Question, reply: Reply, tensors: Tensors) -> None:
        if tensors["counts"].min() < 0 or tensors["counts"].double().sum() > question.site.examples:
            raise BadUpdate("its counts of classes are impossible")
        self.histograms(np.array([question.site.number]))[question.site.number] = tensors["counts"].numpy()
        self.state.pop("clusters", None)


@SELECTORS.register("haccs")
@dataclass(kw_only=True)
class Haccs(KnowsLabels):
    """HACCS: the fastest of sites with like labels (Wolfrath et al. 2022). Where many hold the same."""

    rho: Share = 0.5  # how much speed counts, against loss

    def check(self, job: Job) -> None:
        super().check(job)
        if job.clients > MOST_CLUSTERED:
            raise Refused(f"--selector haccs takes up to {MOST_CLUSTERED:,} clients. For more, use balanced.")

    def clusters(self, numbers: Places) -> Places:
        """By Hellinger distance. A site that fits no cluster is one by itself."""
        if len(self.state.get("clusters", ())) <= numbers.max():
            from sklearn.cluster import OPTICS

            counts = self.histograms(numbers)
            told = np.flatnonzero(counts.any(axis=1))
            points = np.sqrt(counts[told] / counts[told].sum(axis=1, keepdims=True) / 2)
            order = np.lexsort(points.T)  # numbers follow the order of joining, which must not show
            labels = np.full(len(counts), -1)
            if len(told) > 2:
                with np.errstate(divide="ignore", invalid="ignore"):  # equal histograms are no distance apart
                    labels[told[order]] = OPTICS(min_samples=2, metric="euclidean").fit_predict(points[order])
            self.state["clusters"] = torch.from_numpy(labels)
        labels = self.state["clusters"].numpy()[numbers]
        return np.unique(np.where(labels < 0, -1 - np.arange(len(labels)), labels), return_inverse=True)[1]

    def chances(self, clusters: Places, seconds: Floats, losses: Floats) -> Floats:
        latency, loss = (
            np.bincount(clusters, values) / np.bincount(clusters) for values in (seconds, losses)
        )
        chances: Floats = self.rho * (1 - latency / latency.max()) + (1 - self.rho) * loss / (loss.sum() or 1)
        return chances + 1e-12

    def choose(self, candidates: Candidates, count: int, random: Random) -> Sequence[Site]:
        clusters, seconds, losses = (
            self.clusters(candidates.numbers),
            candidates.seconds(),
            candidates.column("loss"),
        )
        chances = self.chances(clusters, seconds, filled(losses, median_of(losses, 1)))
        queue, sizes = np.lexsort((seconds, clusters)), np.bincount(clusters)
        taken, starts, places = np.zeros_like(sizes), np.cumsum(sizes) - sizes, []
        for _ in range(count):
            left = chances * (taken < sizes)
            cluster = random.choice(len(left), p=left / left.sum())
            places.append(queue[starts[cluster] + taken[cluster]])
            taken[cluster] += 1
        return candidates.at(places)
