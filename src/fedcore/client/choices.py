"""What a site decides for itself, whatever the server says."""

import re
from dataclasses import dataclass

import torch

from fedcore.errors import Refused
from fedcore.job import EXTERNAL, SITE_CODE, Job
from fedcore.pieces import names_a_file
from fedcore.text import flag


@dataclass(frozen=True, kw_only=True)
class SiteChoices:
    model: str | None = None
    local: str | None = None
    partition: str | None = None
    device: str | None = None
    attack: str | None = None

    def applied_to(self, job: Job) -> Job:
        """A server may name built-in pieces. Only the site itself can name a file."""
        if job.model == EXTERNAL:
            raise Refused(
                "The server runs --model external: each site brings its own training loop. "
                "Join from Python, with fedcore.join(model, ...)."
            )
        own = {option: value for option, value in vars(self).items() if value is not None}
        for option in SITE_CODE:
            if names_a_file(spec := getattr(job, option) or "") and option not in own:
                raise Refused(
                    f"The job uses {flag(option)} {spec}, and a site runs no file that its server names. "
                    f"Get that file, read it, and join with {flag(option)} and its path here."
                )
        return job.model_copy(update={"attack": None} | own)


def pick_device(name: str) -> torch.device:
    if not re.fullmatch(r"auto|cpu|cuda(:\d{1,2})?", name):
        raise Refused(f"--device cannot be '{name}'. Use auto, cpu, cuda or cuda:N.")
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise Refused(f"This machine has no device {name} that PyTorch can use. Pass --device cpu.")
    return device
