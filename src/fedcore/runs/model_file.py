"""model.safetensors: a whole state dict under its own names, with the data's preparation as metadata."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pydantic import ValidationError
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from fedcore.errors import Refused
from fedcore.files import replacing
from fedcore.layout import Tensors
from fedcore.preparation import Preparation

FORMAT = "1"
VERTICAL_KEY = "vertical"


def write_model(
    path: Path, state: Tensors, spec: str, preparation: Preparation | None, more: dict[str, str] | None = None
) -> None:
    metadata = {"format": "pt", "fedcore_model": FORMAT, "model": spec, **(more or {})}
    if preparation:
        metadata["preparation"] = preparation.model_dump_json()
    with replacing(path) as draft:
        save_file(dict(state), draft, metadata)


def read_model(path: Path) -> dict[str, Tensor]:
    with _opening(path):
        return load_file(path)


@contextmanager
def _opening(path: Path) -> Iterator[None]:
    if not path.is_file():
        raise Refused(f"There is no file {path}. Paths are relative to the current folder.")
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise Refused(
            f"{path} is not a safetensors file ({error}). "
            "Write one with safetensors.torch.save_model(model, path)."
        ) from None


def read_metadata(path: Path) -> dict[str, str]:
    with _opening(path), safe_open(path, "pt") as file:
        metadata: dict[str, str] = file.metadata() or {}
    if metadata.get("fedcore_model", FORMAT) != FORMAT:
        raise Refused(f"{path} was written by a newer fedcore. Upgrade to open it.")
    return metadata


def read_description(path: Path) -> tuple[str, Preparation]:
    """The model's spec and its preparation."""
    metadata = read_metadata(path)
    if "preparation" not in metadata:
        raise Refused(
            f"{path} holds weights, but not how to prepare data for them. If it comes from your own loop, "
            "load it with safetensors. If the method keeps a part of the model at the sites, "
            "each site's whole model is in that site's folder."
        )
    try:
        return metadata["model"], Preparation.model_validate_json(metadata["preparation"])
    except (ValidationError, KeyError):
        raise Refused(f"{path} is damaged. Copy it again from the run's folder.") from None
