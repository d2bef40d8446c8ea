"""The state that a run's phases share, and its way to and from the checkpoint."""

import itertools
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any, TypeVar

from torch import Tensor

from fedcore.attacks import attack_of
from fedcore.compression.transfer import Transfer, classes_in
from fedcore.errors import BadUpdate, FedcoreError, Refused
from fedcore.identity.signing import Identity
from fedcore.job import EXTERNAL
from fedcore.layout import Layout, Tensors, Weights
from fedcore.messages import CLOSING, WITH_THE_MODEL, Advert, Rejection, Task, TaskKind, Turn, clipped
from fedcore.preparation import Preparation
from fedcore.privacy.combinations import check_model
from fedcore.programs.attendance import Attendance
from fedcore.programs.books import Books
from fedcore.programs.dispatcher import Assignment, Dispatcher
from fedcore.programs.global_model import GlobalModel
from fedcore.programs.logbook import Logbook
from fedcore.programs.origin import Origin
from fedcore.programs.plan import Plan
from fedcore.programs.port import Port
from fedcore.programs.progress import Progress, SavedState
from fedcore.programs.roster import Roster
from fedcore.programs.secrecy import discreet_event
from fedcore.programs.spending import Spending
from fedcore.runs.checkpoint import Checkpoint
from fedcore.runs.folder import RunFolder
from fedcore.secure.keys import check_advert
from fedcore.selection import Site
from fedcore.training.objectives import objective_for
from fedcore.training.shared import bind
from fedcore.wire.frames import Specs

Error = TypeVar("Error", bound=FedcoreError)

LINEAGE = 4  # the present, the checkpoint being written, and the two on disk


class Run(Logbook):
    model: GlobalModel  # from the checkpoint, or from `begin`
    transfer: Transfer

    def __init__(
        self, plan: Plan, folder: RunFolder, port: Port, nonce: int, identity: Callable[[], Identity]
    ) -> None:
        """`nonce` is 62 bits that differ each time the server starts, so that no task id is used twice."""
        self.plan = plan
        self._task_ids = itertools.count(nonce >> 32 << 21)  # under 2**53, so JSON readers keep them exact
        self._saving: Awaitable[None] | None = None

        checkpoint = folder.roll_back()
        state = checkpoint and SavedState.from_json(checkpoint.state)
        progress = state.progress if state else Progress(run=f"{nonce:016x}")
        super().__init__(plan.job, folder, port, progress, resumed=checkpoint is not None)
        self.roster = Roster(self.job, plan.names, state.sites if state else ())
        self.origin = Origin() if state else Origin.of(self.job)
        self.attendance = Attendance(port, self.log, self.roster, self.origin, plan, self.progress.run)
        self.dispatcher = Dispatcher(port, self.log, self.roster, self.attendance, self.origin)
        self._identity = cache(identity)
        self.books: Books | None = None
        if self.job.ledger:
            self.books = Books(
                self.job, folder, self._identity(), self.progress.run, self.attendance.certificates
            )
        self.spending = plan.noisy and Spending(
            plan.noisy, folder, resumed=self.resumed, is_simulated=port.virtual
        )
        self.roster.retire(self.spending.retired if self.spending else ())
        if checkpoint and state:
            self._restore(state, checkpoint.tensors)
        elif plan.preparation:
            self.prepare(plan.preparation)

    @property
    def preparation(self) -> Preparation | None:
        """None until it is agreed, and if the sites bring their own loop."""
        return self.attendance.preparation

    @property
    def score_name(self) -> str:
        return objective_for(self.preparation.target).score if self.preparation else "accuracy"

    @property
    def cohort(self) -> int:
        """How many sites can train at once."""
        return min(self.job.per_round, self.roster.active)

    def prepare(self, preparation: Preparation) -> None:
        try:
            attack_of(self.job).check(preparation)
            self.origin.build(self.job, preparation, self.plan.local)
            self.plan.selector.prepare(preparation)
            assert self.origin.layout
            check_model(self.job, preparation, self.origin.layout)
            self._fit_transfer(self.origin.layout, preparation)
        except Refused as error:
            raise self.stop(error) from None
        if preparation.rows or preparation.features:
            self.log("prepared", **preparation.digest())
        self.attendance.settle(preparation)

    def stop(self, error: Error) -> Error:
        """Tell every site why the run ends here."""
        for site_id in self.roster.sites:
            self.port.refuse(site_id, f"the run has stopped. {error}")
        return error

    def _restore(self, state: SavedState, tensors: Tensors) -> None:
        if self.job.model != EXTERNAL:
            self.attendance.settle(preparation := self.folder.load_preparation())
            self.plan.selector.prepare(preparation)
            if self.plan.local.replaces("around"):
                bind(self.plan.local, self.job, preparation)
        layout = Layout(state.entries)
        self.origin.settle(layout, self.folder.load_frozen() if layout.frozen else {})
        weights = Weights(**_under("model", tensors))
        self.model = GlobalModel.of(layout, weights, self.progress.version)
        if published := _under("published", tensors):
            self.model = replace(self.model, segments={**self.model.segments, **published})
        self._fit_transfer(layout, self.preparation)
        for slot, piece in self.plan.stateful.items():
            piece.state.update(_under(slot, tensors))
        if self.books:
            self.books.open(self.model, classes_in(self.preparation), resumed=True, is_simulated=False)
        self.attendance.started = True
        for site_id in state.present:
            self.attendance.excused[site_id] = self.port.now() + self.job.patience
            self.dispatcher.refresh(site_id)

    async def begin(self, layout: Layout, segments: Tensors) -> None:
        """Make the initial model durable, before any site works on it."""
        self.attendance.started = True
        if not self.preparation:  # the first site has described the model, and found that the codec fits it
            self._fit_transfer(layout, None)
        frozen = {name: segments[name] for name in layout.frozen}
        await self.port.compute(partial(self.origin.settle, layout, frozen))
        if self.preparation and not self.port.virtual:
            await self.port.compute(partial(self.folder.save_preparation, self.preparation))
        if frozen and not self.port.virtual:
            await self.port.compute(partial(self.folder.save_frozen, frozen))
        self.model = GlobalModel.of(layout, layout.widen(segments), version=0)
        if self.spending:
            self.spending.begin()
        if self.books:
            self.books.open(
                self.model, classes_in(self.preparation), resumed=False, is_simulated=self.port.virtual
            )
        await self.save()
        await self.saved()

    def _fit_transfer(self, layout: Layout, preparation: Preparation | None) -> None:
        self.transfer = Transfer(self.job, self.plan.codec, self.plan.split, layout, classes_in(preparation))
        self.dispatcher.downloads.begin(self.transfer, lambda: self.model)

    def log(self, event: str, **fields: Any) -> None:
        if self.books:
            self.books.note(event, fields)
        whole = self._event(event, fields)
        if told := discreet_event(whole) if self.plan.hides_cohorts else whole:
            self.folder.log(told)

    def advert_of(self, site_id: str, turn: Turn | None) -> Advert:
        """The site's neighbours would all refuse a bad one, so it must not reach them. Raises BadUpdate."""
        if not (turn and turn.advert and turn.advert.site == site_id):
            raise BadUpdate("it gave no keys for the secure sum")
        check_advert(turn.advert, self.progress.run, self._identity().authority)
        return turn.advert

    def new_task(self, kind: TaskKind, site: Site, **terms: Any) -> Task:
        progress = self.progress
        return Task(
            id=next(self._task_ids),
            kind=kind,
            version=progress.version,
            round=progress.rounds + (kind not in ("upload", *CLOSING)),
            turn=site.turns,
            lineage=tuple(site.lineage),
            head=self.books.head if self.books and kind in WITH_THE_MODEL else None,
            **terms,
        )

    def assignment(
        self, kind: TaskKind, site: Site, expect: Specs, patience: float, **terms: Any
    ) -> Assignment:
        """A task with the model that is for this site."""
        own = None if kind == "global" else self.plan.aggregator.model_for(site.id)
        weights = self.model.layout.narrow(own) if own else self.model.segments
        return Assignment(
            site, self.new_task(kind, site, model=int(bool(own)), **terms), weights, expect, patience
        )

    def span_of(self, assignment: Assignment) -> dict[str, float]:
        """When a task that has been answered went out, and how long it took."""
        began = self.seconds() - (self.port.now() - assignment.since)
        return {"began": round(began, 6), "seconds": assignment.seconds}

    def reject(self, site: Site, reason: str, **details: float) -> None:
        site.rejected += 1
        self.progress.rejected += 1
        self.log("rejected", site=site.id, reason=reason, **details)
        self.port.send(site.id, Rejection(reason=clipped(reason)))

    async def save(self) -> None:
        """Start writing a checkpoint of this moment. It overlaps with the next round's downloads."""
        await self.saved()
        progress = self.progress
        self.note_costs()
        if self.port.virtual:
            return
        sites = [site for site in self.roster.sites.values() if site.joined]
        for site in sites:
            site.lineage = (site.lineage[:1] + site.lineage)[:LINEAGE]
        present = [site.id for site in sites if self.attendance.is_present(site.id)]
        state = SavedState(progress=progress, entries=self.model.layout.entries, sites=sites, present=present)
        tensors = {f"model/{name}": flat for name, flat in self.model.weights._asdict().items()}
        if self.plan.codec.both and self.model.version:
            moved = self.model.segments.keys() - self.model.layout.buffers.keys()
            tensors |= {f"published/{name}": self.model.segments[name] for name in moved}
        for slot, piece in self.plan.stateful.items():
            # The selector works on during the write. The others wait for `saved`, so need no copy.
            copy = Tensor.clone if slot == "selector" else Tensor.contiguous
            tensors |= {f"{slot}/{name}": copy(tensor) for name, tensor in piece.state.items()}
        checkpoint = Checkpoint(state.to_json(), tensors, self.folder.events_bytes())
        self._saving = self.port.compute(partial(self.folder.save_checkpoint, checkpoint))

    async def saved(self) -> None:
        """Wait until the last checkpoint is durable."""
        if saving := self._saving:
            self._saving = None
            await saving

    def state_dict(self) -> Tensors:
        return self.model.layout.unpack({**self.model.segments, **self.origin.frozen})


def _under(prefix: str, tensors: Tensors) -> dict[str, Tensor]:
    return {
        name.partition("/")[2]: tensor for name, tensor in tensors.items() if name.startswith(prefix + "/")
    }
