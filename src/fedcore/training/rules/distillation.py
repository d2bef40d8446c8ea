"""Rules that pass on what models say about public rows."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Annotated

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn
from torch.nn import functional

from fedcore.aggregation import Aggregate, Aggregator, Overview, Update, Wrapping
from fedcore.data import Rows
from fedcore.defaults import KNOWLEDGE_ONLY
from fedcore.errors import BadUpdate, Refused
from fedcore.job import Job
from fedcore.layout import Weights, allocate_all, is_finite
from fedcore.models import Binding, build_model
from fedcore.pieces import Positive
from fedcore.preparing.public import public_rows
from fedcore.randomness import TORCH_GENERATOR, derive_seed
from fedcore.training.evaluation import outputs_for
from fedcore.training.lesson import Lesson
from fedcore.training.local import LOCAL_RULES, Exchange, LocalRule
from fedcore.training.loop import Hooks, Minibatches, train
from fedcore.training.recipe import Effort, Recipe
from fedcore.training.rules.private import Private
from fedcore.training.rules.second import set_weights, weights_of

PublicRows = Annotated[int, Field(ge=2, le=100_000)]
BATCH = 128


@dataclass
class Imitation:
    """The labels are other models' outputs."""

    distance: Callable[[Tensor, Tensor], Tensor]

    def loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return self.distance(outputs, labels)

    def squared_losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return outputs.new_zeros(())  # nobody is told


@LOCAL_RULES.register("fedmd")
class FedMd(Private):
    """FedMD: a site fits the sites' mean outputs on public rows, then its own rows (Li and Wang 2019)."""

    mixes_models, reads_public, needs = True, True, KNOWLEDGE_ONLY

    def __init__(self, *, rows: PublicRows = 512, rate: Positive = 0.2) -> None:
        self._rows, self._rate = rows, rate

    def exchange(self, model: nn.Module, place: int) -> Exchange:
        if self.preparation.inputs.kind in ("nodes", "graphs"):
            raise Refused("--local fedmd sends its public rows to the sites, which it cannot do with graphs.")
        self._inputs = nn.Parameter(torch.zeros(self._rows, *self.preparation.shape), requires_grad=False)
        self._outputs = nn.Parameter(torch.zeros(self._rows, self.preparation.outputs))
        return Exchange(nn.Module(), beside={"public": self._inputs, "outputs": self._outputs})

    def stock(self) -> None:
        rows = public_rows(self.job, self.preparation, self._rows)
        self._inputs.copy_(rows.features(torch.arange(self._rows) % len(rows)))

    def train(self, lesson: Lesson) -> Effort:
        consensus = self._outputs.detach()
        public = Rows(self._inputs, consensus).for_model(lesson.model)
        if consensus.any():
            digest = replace(lesson, rows=public, objective=Imitation(functional.mse_loss))
            digest.but(epochs=1, lr=lesson.recipe.lr * self._rate).run()
        effort = lesson.run()
        consensus.copy_(outputs_for(lesson.model, public, self.preparation.outputs))
        return effort


@LOCAL_RULES.register("feddf")
class FedDf(LocalRule):
    """FedDF: the server distils the ensemble of the sites' models into their mean (Lin et al. 2020)."""

    mixes_models = reads_public = reads_updates = True
    needs = {"mode": "sync"}  # noqa: RUF012

    def __init__(self, *, rows: PublicRows = 2048, epochs: PositiveInt = 5, lr: Positive = 1e-3) -> None:
        self.rows, self.epochs, self.lr = rows, epochs, lr

    def check(self, job: Job) -> None:
        super().check(job)
        self.has_global = len(job.models) == 1
        if not self.has_global and (job.codec or not job.aggregator.startswith("fedavg")):
            raise Refused(
                "--local feddf takes the plain mean of each architecture's exact updates.",
                {"aggregator": "fedavg", "codec": "none"},
            )

    def exchange(self, model: nn.Module, place: int) -> Exchange:
        """Every architecture travels, and a site changes only its own."""
        self.require_classes()
        job, self.has_global = self.job, len(self.job.models) == 1
        self.models = [
            model if number == place else build_model(spec, self.preparation, job.seed)
            for number, spec in enumerate(job.models)
        ]
        return Exchange(model if self.has_global else nn.ModuleList(self.models))

    def around(self, rule: Aggregator) -> Aggregator:
        return _Fusing(rule, self)


class _Fusing(Wrapping):
    def __init__(self, rule: Aggregator, method: FedDf) -> None:
        super().__init__(rule)
        self._method = method
        self._teachers: dict[str, tuple[int, Tensor]] = {}  # each one's architecture, and its outputs

    def attach(self, overview: Overview) -> None:
        super().attach(overview)
        method, layout = self._method, overview.layout
        self._binding = Binding(method.models[0] if method.has_global else nn.ModuleList(method.models))
        self._binding.load(overview.frozen or layout.narrow(overview.model))
        self._public = public_rows(overview.job, method.preparation, method.rows)
        self._places = torch.zeros(layout.trainable_size, dtype=torch.long)  # each weight's architecture
        for entry in () if method.has_global else layout.entries:
            if entry.role == "trainable":
                self._places[layout.span(entry.name)] = int(entry.name.partition(".")[0])

    def _load(self, trainable: Tensor, buffers: Update | Aggregate) -> None:
        self._binding.load(
            self._binding.layout.narrow(Weights(trainable, buffers.statistics, buffers.counters))
        )

    def _outputs(self, model: nn.Module, chosen: Tensor | None = None) -> Tensor:
        return outputs_for(model, self._public.for_model(model), self._method.preparation.outputs, chosen)

    def add(self, update: Update) -> None:
        place = int(self._places[update.delta.abs().argmax()])
        self._load(update.model, update)
        if not is_finite(outputs := self._outputs(self._method.models[place])):
            raise BadUpdate("its outputs on the public rows are not finite")
        super().add(update)
        self._teachers[update.site] = place, outputs

    def result(self) -> Aggregate:
        result, weights, layout = super().result(), self.overview.weights, self._binding.layout
        if not self._method.has_global:  # the others' zeros have diluted each mean
            shares = torch.zeros(len(self._method.models))
            for site, (place, _) in sorted(self._teachers.items()):
                shares[place] += result.shares[site]
            result.delta.div_(shares.clamp(min=1e-12)[self._places])
        self._load(weights + result.delta, result)
        ensemble = torch.stack([outputs for _, (_, outputs) in sorted(self._teachers.items())]).mean(dim=0)
        with TORCH_GENERATOR:
            for student in self._method.models:
                self._distil(student, ensemble.softmax(dim=1))
        trained = self._binding.dump(allocate_all(layout.moving))
        return replace(result, delta=layout.widen_role(trained, "trainable") - weights)

    def _distil(self, student: nn.Module, chances: Tensor) -> None:
        """It stops at the first epoch that does no good on a tenth of the rows, which are held out."""
        rows = replace(self._public, labels=chances).for_model(student)
        held = torch.arange(len(rows) * 9 // 10, len(rows))
        recipe = Recipe("adam", self._method.lr, 0, self._method.epochs, BATCH)
        seed = derive_seed(self.overview.job.seed, "distil", self.overview.version)
        taught = replace(rows, labels=rows.labels[: held[0]])  # rows are counted by their labels
        descent = Minibatches(student, taught, Imitation(functional.cross_entropy), recipe, seed)
        steps, best, least = 0, weights_of(student), float("inf")

        def has_stalled() -> bool:
            nonlocal steps, best, least
            steps += 1
            if (steps - 1) % -(-len(taught) // BATCH):
                return False
            loss = float(functional.cross_entropy(self._outputs(student, held), chances[held]))
            student.train()
            if has_gained := loss < least:
                best, least = weights_of(student), loss
            return not has_gained

        has_stalled()
        train(descent, recipe, Hooks(), seed, has_stalled)
        set_weights(student, best)

    def reset(self) -> None:
        super().reset()
        self._teachers = {}
