"""Doing a run's arithmetic again, from the updates that it kept."""

import copy
import statistics
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from fedcore.auditing.history import History, Tampered, entries_in
from fedcore.compression.transfer import Transfer
from fedcore.errors import BadUpdate
from fedcore.job import Job
from fedcore.layout import Tensors, Weights, sha256
from fedcore.ledger.entries import KEPT, Entry
from fedcore.messages import Reply, Task
from fedcore.pieces import names_a_file
from fedcore.programs.folding import Contribution, Folding
from fedcore.programs.global_model import GlobalModel
from fedcore.programs.plan import make_plan
from fedcore.runs.claim import LEDGER
from fedcore.selection import SELECTORS, Selector

ROUNDING = 1e-5  # of a model's largest weight: sums come out differently on other processors
ARITHMETIC = ("aggregator", "server_step", "staleness", "codec", "split")
# The rest plays no part in a step, and may name files, which are not to be opened.
IRRELEVANT = {
    "model": "linear",
    "data": "digits",
    "local": "plain",
    "modulation": "steady",
    "explain": False,
    "baseline": False,
    "tensorboard": False,
    "partition": None,
    "public": None,
    "dp": None,
    "event": None,
}


def code_in(job: Job) -> list[str]:
    return [
        spec for name in ARITHMETIC if any(map(names_a_file, (spec := getattr(job, name) or "").split("+")))
    ]


class Replay:
    """It is also the aggregator's overview."""

    def __init__(self, folder: Path, history: History, job: Job) -> None:
        self._folder, self._history = folder, history
        selector = "random" if names_a_file(job.selector) else job.selector
        self.weighs_by_rows = (
            selector == job.selector and type(SELECTORS.build(selector)).weight is Selector.weight
        )
        self.job = job.model_copy(update=IRRELEVANT | {"selector": selector})
        self.layout, self.frozen = history.layout, dict[str, torch.Tensor]()
        self._start = lru_cache(maxsize=1)(self._kept)  # the updates of a round share theirs
        self._saved: dict[int, tuple[GlobalModel, int, dict[str, Any]]] = {}
        self.rounds = self.updates = self.all_rows = 0
        self.rows: Mapping[str, int] = {}
        self.exact = self.close = 0  # steps that gave the sealed model: bit for bit, and within rounding

    @property
    def model(self) -> Weights:
        return self._model.weights

    @property
    def weights(self) -> torch.Tensor:
        return self.model.trainable

    @property
    def version(self) -> int:
        return self._model.version

    def run(self) -> None:
        """Raises Tampered."""
        first = next(iter(self._history.seals.values()))
        self._model = GlobalModel.of(self.layout, self.layout.widen(self._kept(first["model"])), 0)
        self._restart({})
        for entry, _ in entries_in(self._folder / LEDGER):
            try:
                self._follow(entry)
            except (BadUpdate, ValueError, KeyError, TypeError, RuntimeError) as error:
                raise Tampered(f"Entry {entry['number']:,} cannot be replayed: {error}.") from None

    def _restart(self, states: Mapping[str, Any]) -> None:
        plan = self._plan = make_plan(self.job)
        transfer = Transfer(self.job, plan.codec, plan.split, self.layout, self._history.opened["classes"])
        for name, state in copy.deepcopy(states).items():
            plan.stateful[name].state.update(state)
        self._folding, self._discounts = Folding(plan, transfer), list[float]()
        self._has_stepped = False
        plan.aggregator.attach(self)

    def _follow(self, entry: Entry) -> None:
        self.rounds = entry.get("rounds", self.rounds)
        match entry["kind"]:
            case "members":
                self.rows, self.all_rows = entry["rows"], sum(entry["rows"].values())
            case "update":
                self._add(entry)
            case "diverged":
                self._plan.aggregator.rejected(entry["site"])
            case "unchanged":
                with suppress(BadUpdate):
                    if entry["stepped"]:
                        self._folding.step(self._model, statistics.fmean(self._discounts))
                self._plan.aggregator.reset()
                self._discounts = []
            case "aggregated":
                self._step(entry)
            case "seal":
                self._compare(entry)
            case "resumed":
                self._model, self.updates, states = self._saved[entry["version"]]
                self._restart(states)

    def _add(self, entry: Entry) -> None:
        claim, plan = entry["claim"], self._plan
        reply = Reply(**{key: claim[key] for key in ("task", "examples", "work", "withheld", "metrics")})
        task = Task(id=reply.task, kind="train", **entry["terms"])
        start = self._start(self._history.seals[claim["head"]]["model"])
        tensors = {} if reply.withheld else self._kept(claim["sha256"])
        if self.weighs_by_rows and entry["weight"] != reply.examples:
            raise BadUpdate(f"site {claim['site']} signed for other rows than it was given weight for")
        given = Contribution(claim["site"], task, reply, tensors, start, entry["weight"], entry["rate"])
        plan.aggregator.add(update := self._folding.update(self._model, self.rounds, given))
        self._discounts.append(update.discount)

    def _step(self, entry: Entry) -> None:
        self._model, aggregate = self._folding.step(self._model, statistics.fmean(self._discounts))
        found = {**aggregate.shares}, {site: own.trust for site, own in aggregate.standings.items()}
        if found[1].keys() != entry["trust"].keys():
            raise BadUpdate("the rule gives reputations to other sites than it records")
        for ours, theirs in zip(found, (entry["shares"], entry["trust"]), strict=True):
            if any(abs(ours.get(site, 0) - (value or 0)) > 1e-4 for site, value in theirs.items()):
                raise BadUpdate("the rule gives other weights or reputations than it records")
        self.updates += len(self._discounts)
        self._discounts, self._has_stepped = [], True

    def _compare(self, seal: Entry) -> None:
        if seal["version"] in self._history.returns:
            states = {name: piece.state for name, piece in self._plan.stateful.items() if name != "selector"}
            self._saved[seal["version"]] = self._model, self.updates, copy.deepcopy(states)
        if not self._has_stepped:
            return
        self._has_stepped = False
        if sha256(self._model.segments) == seal["model"]:
            self.exact += 1
            return
        for name, theirs in self._kept(seal["model"]).items():
            difference = (self._model.segments[name].double() - theirs.double()).abs().max()
            if not difference <= ROUNDING * theirs.double().abs().max():
                raise Tampered(
                    f"Version {seal['version']} is not what the job's rule makes of the recorded updates "
                    f"(entry {seal['number']:,})."
                )
        self.close += 1

    def _kept(self, digest: str) -> Tensors:
        path = self._folder / KEPT / f"{int(digest, 16):064x}.safetensors"
        try:
            if sha256(tensors := load_file(path)) == digest:
                return {name: tensor.clone() for name, tensor in tensors.items()}
        except (OSError, SafetensorError):
            pass
        raise Tampered(f"{path} is missing, or is not what the ledger names.")
