"""Vertical learning at the server, from the first party's arrival to the summary.

Every party is needed for every row. So when one goes, the session ends, and once all are here again
a new one begins from the last round that all have saved.
"""

import hashlib
import statistics
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

import torch
from pydantic import TypeAdapter

from fedcore.errors import FedcoreError
from fedcore.layout import DTYPES, Tensors
from fedcore.messages import Name, Validation, Welcome
from fedcore.programs.logbook import Logbook
from fedcore.programs.port import Port
from fedcore.programs.progress import Progress
from fedcore.runs.checkpoint import Checkpoint
from fedcore.runs.claim import MODEL
from fedcore.runs.folder import RunFolder
from fedcore.training.objectives import Objective, objective_for
from fedcore.training.recipe import learning_rate
from fedcore.vertical.flows import Flows, embedded
from fedcore.vertical.opening import Setting, align, ask_all, open_session
from fedcore.vertical.part import Description
from fedcore.vertical.plan import VerticalPlan
from fedcore.vertical.relay import Interrupted, Relay
from fedcore.vertical.schedule import PREDICT, SCORE

ListedSums = dict[str, list[int] | list[float]]


@dataclass(kw_only=True)
class Saved:
    """The server's checkpoint. The weights are in the parties'."""

    progress: Progress
    parties: list[str] = field(default_factory=list)
    steps: list[int] = field(default_factory=list)


class VerticalRun(Logbook):
    def __init__(self, plan: VerticalPlan, folder: RunFolder, port: Port, nonce: int) -> None:
        checkpoint, self._adapter = folder.roll_back(), TypeAdapter(Saved)
        fresh = Saved(progress=Progress(run=f"{nonce:016x}"))
        self._saved = self._adapter.validate_json(checkpoint.state) if checkpoint else fresh
        super().__init__(plan.job, folder, port, deepcopy(self._saved.progress), resumed=bool(checkpoint))
        self._plan, self._session, self._is_announced = plan, nonce, False
        welcome = Welcome(run=self.progress.run, job=self.job, share=0)
        self._relay = Relay(port, self.log, welcome, self._saved.parties)

    async def conduct(self) -> dict[str, Any]:
        if self.resumed:
            self.log("resumed", rounds=self.progress.rounds, expecting=[])
        while True:
            await self._relay.assemble(is_settled=self.progress.rounds > 0)
            self._session += 1
            try:
                summary = await self._train_and_score()
            except Interrupted:
                self.progress, self._clock_zero = deepcopy(self._saved.progress), None
                self.log(
                    "notice", text=f"Training goes on after round {self.progress.rounds} once all are here."
                )
            except FedcoreError as error:
                self._relay.dismiss(error)
                raise
            else:
                self._relay.dismiss()
                return summary

    async def _train_and_score(self) -> dict[str, Any]:
        relay, progress = self._relay, self.progress
        setting = await open_session(relay, self._plan, self._session, progress.rounds, self.log)
        self._objective, digest = objective_for(setting.labels.target), _digest(setting)
        if not self._is_announced:
            self.log(
                "aligned",
                shared=setting.shared_rows,
                rows=dict(zip(relay.parties, setting.own_rows, strict=True)),
            )
            self.log("prepared", **digest)
        self.start_clock()
        if not self._is_announced:
            self.log("started", sites=len(relay.parties), rounds=progress.rounds)
        self._is_announced, steps = True, self._saved.steps or [0] * len(relay.parties)
        await Flows(relay, self._plan, setting, steps, self._close_round).train(progress.rounds)
        contributions = await self._score(setting)
        hashes = await ask_all(relay, "keep", told=Name)
        about = Description(
            run=progress.run,
            method=self.job.vertical or "",
            parties=tuple(relay.parties),
            holders=tuple(setting.holders),
            outputs=setting.labels.outputs,
        )
        with self.folder.writing():
            about.write(self.folder.path / MODEL, {})
        self.log("finished", rounds=progress.rounds)
        parties = {
            party: {
                "rows": setting.own_rows[place],
                "examples": setting.training_rows,
                "updates": self._saved.steps[place]
                if self._plan.method.is_cached and place not in setting.holders
                else progress.updates,
                **dict.fromkeys(["rejected", "late", "missed"], 0),
                "holds_labels": place in setting.holders,
                "columns": list(setting.columns[place].features),
                "contribution": contributions[place],
            }
            for place, party in enumerate(relay.parties)
        }
        sha256 = hashlib.sha256("".join(hashes).encode()).hexdigest()
        own = {"shared_rows": setting.shared_rows, "per_client": parties, "model_sha256": sha256}
        return self.summary(self._objective.score) | digest | own

    def _close_round(self, validations: list[Validation], losses: list[float], steps: list[int]) -> None:
        progress, rows = self.progress, sum(own.rows for own in validations)
        scores = {self._objective.score: sum(own.correct for own in validations) / rows} if rows else {}
        scores |= {"loss": statistics.fmean(losses)} if losses else {}
        progress.rounds, progress.updates = progress.rounds + 1, sum(steps)
        self.note_score(scores.get(self._objective.score), progress.rounds)
        seconds, lr = self.seconds() - progress.seconds, learning_rate(self.job, progress.rounds, 1)
        self.log(
            "round",
            round=progress.rounds,
            seconds=seconds,
            updates=progress.updates,
            lr=lr,
            **self.traffic(),
            **scores,
        )
        self.note_costs()
        self._saved = Saved(progress=deepcopy(progress), parties=self._relay.parties, steps=steps)
        if not self.port.virtual:
            state = self._adapter.dump_json(self._saved).decode()
            self.folder.save_checkpoint(Checkpoint(state, {}, self.folder.events_bytes()))

    async def _score(self, setting: Setting) -> list[float]:
        """Returns each party's contribution."""
        relay, objective, progress, holders = self._relay, self._objective, self.progress, setting.holders
        await relay.ask(embedded(holders, len(relay.parties), SCORE))
        told = await ask_all(relay, "score", told=tuple[ListedSums, list[float]], among=holders)
        pooled, rows = _pooled([sums for sums, _ in told], objective)
        if sum(rows):
            progress.scores, progress.details = objective.scores(pooled), objective.details(pooled)
            self.note_score(progress.scores[objective.score], progress.rounds)
        if sum(rows) and self.job.baseline and len(relay.parties) > 1:
            alone, _ = _pooled(await ask_all(relay, "alone", told=ListedSums, among=holders), objective)
            progress.details["local_only"] = objective.scores(alone)[objective.score]
        shares = torch.tensor(rows, dtype=torch.float64) / max(1, sum(rows))
        return (shares @ torch.tensor([own for _, own in told], dtype=torch.float64)).tolist()


def _pooled(told: Sequence[ListedSums], objective: Objective) -> tuple[Tensors, list[float]]:
    """The holders' sums together, and each one's test rows."""
    specs = objective.specs.items()
    try:
        sums = [
            {n: torch.tensor(own[n], dtype=DTYPES[s.dtype]).view(s.shape) for n, s in specs} for own in told
        ]
        rows = [float(objective.rows_in(own)) for own in sums]  # type: ignore[arg-type]
    except (KeyError, RuntimeError, TypeError):
        raise FedcoreError("A holder's test counts are impossible.") from None
    return {name: torch.stack([own[name] for own in sums]).sum(dim=0) for name, _ in specs}, rows


def _digest(setting: Setting) -> dict[str, Any]:
    return setting.labels.digest() | {
        "features": [name for own in setting.columns for name in own.features],
        "left_out": {name: why for own in setting.columns for name, why in own.left_out.items()},
    }


async def predict_jointly(relay: Relay, about: Description, session: int) -> int:
    """Returns how many rows all parties have. Only the holders get the predictions."""
    while True:
        await relay.assemble(is_settled=True)
        try:
            *_, shared = await align(relay, session := session + 1, fewest=1)
            await relay.ask(embedded(about.holders, len(about.parties), PREDICT))
            await ask_all(relay, "predict", among=about.holders)
        except Interrupted:
            continue
        except FedcoreError as error:
            relay.dismiss(error)
            raise
        relay.dismiss()
        return shared
