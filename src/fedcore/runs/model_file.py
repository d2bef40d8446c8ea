"""model.safetensors: a whole state dict, under its own names."""

from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from fedcore.errors import Refused
from fedcore.files import replacing
from fedcore.job import Job
from fedcore.layout import Tensors

FORMAT = "1"


def write_model(path: Path, state: Tensors, job: Job) -> None:
    metadata = {"format": "pt", "fedcore_model": FORMAT, "model": job.model}
    with replacing(path) as draft:
        save_file(dict(state), draft, metadata)


def read_model(path: Path) -> dict[str, Tensor]:
    if not path.is_file():
        raise Refused(f"There is no file {path}. Paths are relative to the current folder.")
    try:
        return load_file(path)
    except (OSError, SafetensorError) as error:
        raise Refused(
            f"{path} is not a safetensors file ({error}). "
            "Write one with safetensors.torch.save_model(model, path)."
        ) from None
