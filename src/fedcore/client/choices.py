"""What a site decides for itself, whatever the server says."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, get_args

import torch

from fedcore.errors import Refused
from fedcore.job import Job
from fedcore.messages import Resource
from fedcore.text import flag, suggest


@dataclass(frozen=True, kw_only=True)
class SiteChoices:
    model: str | None = None
    local: str | None = None
    partition: str | None = None
    codec: str | None = None
    split: str | None = None
    device: str | None = None
    attack: str | None = None

    def place_in(self, job: Job, share: int) -> int:
        """Of its architecture among the job's: the one that it names, or else the one that it is dealt."""
        models = self.applied_to(job).models
        return models.index(self.model) if self.model in models else share % len(models)

    def applied_to(self, job: Job) -> Job:
        """A server may name built-in pieces. Only the site itself can name a file."""
        own = {option: value for option, value in vars(self).items() if value is not None}
        files = job.site_files()
        for option in {"codec", "split"} & own.keys() - files.keys():  # both ends must do the same
            raise Refused(f"The job names no file for {flag(option)}, so leave that out here.")
        for option, spec in files.items():
            if option not in own:
                raise Refused(
                    f"The job uses {flag(option)} {spec}, and a site runs no file that its server names. "
                    f"Get that file, read it, and join with {flag(option)} and its path here."
                )
        if self.model in job.models and "model" not in files:
            del own["model"]
        return job.model_copy(update={"attack": None} | own)


@dataclass(frozen=True, kw_only=True)
class Offer:
    """What a site tells of itself when it is ready."""

    resources: Mapping[Resource, float] = field(default_factory=dict)
    shares_rows: bool = False


def declared(resources: str | Mapping[str, Any] | None) -> dict[Resource, float]:
    """From a mapping, or from text such as `memory=8,battery=0.6`."""
    if isinstance(resources, str):
        resources = dict(pair.partition("=")[::2] for pair in resources.split(",") if pair.strip())
    found: dict[Any, float] = {}
    for key, value in (resources or {}).items():
        if (name := key.strip().lower()) not in get_args(Resource):
            raise Refused(f"There is no resource '{name}'. {suggest(name, get_args(Resource))}")
        most = 1 if name == "battery" else 1e12
        try:
            found[name] = float(value)
        except (TypeError, ValueError):
            found[name] = -1
        if not 0 <= found[name] <= most:
            raise Refused(f"The resource {name} must be a number from 0 to {most:g}, as in {name}=0.5.")
    return found


def pick_device(name: str) -> torch.device:
    if not re.fullmatch(r"auto|cpu|cuda(:\d{1,2})?", name):
        raise Refused(f"--device cannot be '{name}'. Use auto, cpu, cuda or cuda:N.")
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise Refused(f"This machine has no device {name} that PyTorch can use. Pass --device cpu.")
    return device
