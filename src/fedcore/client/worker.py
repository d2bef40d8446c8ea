"""A site that trains with the built-in loop."""

from collections.abc import Callable

from fedcore.client.choices import pick_device
from fedcore.client.memory import SiteMemory
from fedcore.data import Holding, Rows
from fedcore.job import Job
from fedcore.layout import Tensors
from fedcore.messages import Reply, Task, Validation
from fedcore.models import Binding, build_model
from fedcore.preparation import Preparation
from fedcore.preparing.encoding import encode_holding
from fedcore.randomness import derive_seed, generator
from fedcore.training import LOCAL_RULES
from fedcore.training.evaluation import outputs_for
from fedcore.training.loop import train
from fedcore.training.objectives import objective_for
from fedcore.training.recipe import Recipe


class Worker:
    def __init__(
        self, site: str, job: Job, preparation: Preparation, holding: Holding, memory: SiteMemory
    ) -> None:
        self._site, self.job, self.preparation, self._memory = site, job, preparation, memory
        self._model = build_model(job.model, preparation, job.seed).to(pick_device(job.device))
        self._objective = objective_for(preparation.target)
        self.rule = LOCAL_RULES.build(job.local)
        encoded = encode_holding(holding, preparation, generator(job.seed, "sample", site))
        self._train, self._validation, self._test = (rows.for_model(self._model) for rows in encoded)
        self.binding = Binding(self._model)
        self.examples = len(self._train)

    def load(self, task: Task, weights: Tensors) -> None:
        """Make the model this site's version of the global one."""
        self.binding.load(weights)
        self.rule.state = self._memory.recall(task)
        self.rule.receive(self._model)

    def answer(self, task: Task, weights: Tensors, withdrawn: Callable[[], bool]) -> tuple[Reply, Tensors]:
        """The reply to a training or evaluation task. It reuses the memory of `weights`."""
        self.load(task, weights)
        if task.kind == "evaluate":
            outputs = outputs_for(self._model, self._test, self.preparation.outputs)
            return Reply(task=task.id), self._objective.sums(outputs, self._test.labels.cpu())
        before = self._validate(self._validation)
        all_rows = self.preparation.rows or self.examples * self.job.clients
        recipe = Recipe.of(
            self.job, task.round, self.examples, all_rows if self.rule.shares else self.examples
        )
        seed = derive_seed(self.job.seed, "train", self._site, task.turn)
        metrics = {
            "loss": train(self._model, self._train, self._objective, recipe, self.rule, seed, withdrawn)
        }
        if (after := self._validate(self._validation)) and after.rows:
            metrics[self._objective.score] = after.correct / after.rows
        self.rule.keep(self._model)
        self._memory.file(task, self.rule.state)
        reply = Reply(task=task.id, examples=self.examples, metrics=metrics, validation=before)
        return reply, self.binding.dump(into=weights) if self.rule.shares else weights

    def _validate(self, rows: Rows) -> Validation | None:
        if not len(rows):
            return None
        return self._objective.validation(
            outputs_for(self._model, rows, self.preparation.outputs), rows.labels.cpu()
        )
