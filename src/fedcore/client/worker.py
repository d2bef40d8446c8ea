"""A site that trains with the built-in loop."""

import re
from collections.abc import Callable
from dataclasses import dataclass

import torch

from fedcore.data import DATASETS, Rows, Splits, site_splits
from fedcore.errors import Refused
from fedcore.job import EXTERNAL, SITE_CODE, Job
from fedcore.layout import Tensors
from fedcore.messages import Reply, Task
from fedcore.models import Binding, build_model, inputs_for
from fedcore.pieces import names_a_file
from fedcore.randomness import derive_seed
from fedcore.text import flag
from fedcore.training import LOCAL_RULES
from fedcore.training.evaluation import final_sums, validation_sums
from fedcore.training.loop import train


@dataclass(frozen=True, kw_only=True)
class SiteChoices:
    """What a site decides for itself, whatever the server says."""

    model: str | None = None
    local: str | None = None
    partition: str | None = None
    device: str | None = None


class Worker:
    def __init__(self, job: Job, share: int, choices: SiteChoices) -> None:
        self._job = job = _as_the_site_allows(job, choices)
        self._share = share
        self._schema = DATASETS.build(job.data).schema
        if share >= job.clients:
            raise Refused(f"The server gave this site share {share + 1} of only {job.clients}.")
        device = pick_device(job.device)
        self._model = build_model(job.model, self._schema, job.seed).to(device)
        self._rule = LOCAL_RULES.build(job.local)
        self._rows = Splits(
            *(Rows(inputs_for(self._model, r.inputs), r.labels.to(device)) for r in site_splits(job, share))
        )
        self.binding = Binding(self._model)
        self.examples = len(self._rows.train)

    def answer(self, task: Task, weights: Tensors, withdrawn: Callable[[], bool]) -> tuple[Reply, Tensors]:
        """The reply to a training or evaluation task. It reuses the memory of `weights`."""
        self.binding.load(weights)
        if task.kind == "evaluate":
            return Reply(task=task.id), final_sums(self._model, self._rows.test, self._schema.classes)
        before = validation_sums(self._model, self._rows.validation)
        seed = derive_seed(self._job.seed, "train", self._share, task.turn)
        metrics = {"loss": train(self._model, self._rows.train, self._job, self._rule, seed, withdrawn)}
        if after := validation_sums(self._model, self._rows.validation):
            metrics["accuracy"] = after.correct / after.rows
        reply = Reply(task=task.id, examples=self.examples, metrics=metrics, validation=before)
        return reply, self.binding.dump(into=weights)


def _as_the_site_allows(job: Job, choices: SiteChoices) -> Job:
    """A server may name built-in pieces. Only the site itself can name a file."""
    if job.model == EXTERNAL:
        raise Refused(
            "The server runs --model external: each site brings its own training loop. "
            "Join from Python, with fedcore.join(model, ...)."
        )
    if names_a_file(job.data):
        raise Refused(
            f"The job takes its data from {job.data}, and a site runs no file that its server names."
        )
    own = {option: value for option, value in vars(choices).items() if value is not None}
    for option in SITE_CODE:
        if names_a_file(spec := getattr(job, option)) and option not in own:
            raise Refused(
                f"The job uses {flag(option)} {spec}, and a site runs no file that its server names. "
                f"Get that file, read it, and join with {flag(option)} and its path here."
            )
    return job.model_copy(update=own)


def pick_device(name: str) -> torch.device:
    if not re.fullmatch(r"auto|cpu|cuda(:\d{1,2})?", name):
        raise Refused(f"--device cannot be '{name}'. Use auto, cpu, cuda or cuda:N.")
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise Refused(f"This machine has no device {name} that PyTorch can use. Pass --device cpu.")
    return device
