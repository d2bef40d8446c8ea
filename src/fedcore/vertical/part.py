"""A party's part of the model, and its file. The server's has no weights, and only names the parties."""

from pathlib import Path
from typing import Self

import torch
from pydantic import ValidationError
from torch import Tensor, nn

from fedcore.errors import Refused
from fedcore.models import build_model
from fedcore.pieces import names_a_file
from fedcore.preparation import InputSpec, Plain, Preparation, Target
from fedcore.randomness import TORCH_GENERATOR, derive_seed
from fedcore.runs.model_file import VERTICAL_KEY, read_metadata, read_model, write_model
from fedcore.vertical.methods import VERTICAL

HEAD_WIDTH = 64


class Description(Plain):
    run: str
    method: str
    parties: tuple[str, ...]
    holders: tuple[int, ...]
    outputs: int
    # The rest is a party's own.
    place: int | None = None
    key: str = ""
    model: str = "linear"
    columns: Preparation | None = None
    target: Target | None = None

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            return cls.model_validate_json(read_metadata(path)[VERTICAL_KEY])
        except KeyError:
            raise Refused(f"{path} is not from vertical learning.") from None
        except ValidationError:
            raise Refused(f"{path} is damaged. Copy it again from the run's folder.") from None

    def write(self, path: Path, state: dict[str, Tensor]) -> None:
        write_model(path, state, self.model, None, {VERTICAL_KEY: self.model_dump_json()})


class Part(nn.Module):
    """The bottom turns the party's columns into an embedding. A holder's head turns all into outputs."""

    def __init__(self, about: Description, seed: int) -> None:
        super().__init__()
        self.about, self.method = about, VERTICAL.build(about.method)
        features = about.columns.shape if about.columns else (1,)
        self.width = about.outputs if self.method.is_linear else self.method.width
        self.head = nn.Sequential()
        if self.method.is_linear:
            self.bottom: nn.Module = nn.Linear(features[0], self.width, bias=about.place == about.holders[0])
            for parameter in self.parameters():
                nn.init.zeros_(parameter)
            return
        target = Target(name="", task="classification", classes=("",) * self.width)
        ends = Preparation(format="table", inputs=InputSpec(kind="vectors", shape=features), target=target)
        # Bounded, so that noise of a given size hides as much at the end as at the start.
        self.bottom = nn.Sequential(
            build_model(about.model, ends, derive_seed(seed, about.place or 0)), nn.Tanh()
        )
        if about.target:
            with TORCH_GENERATOR:
                torch.manual_seed(derive_seed(seed, "head"))
                inputs = self.width * len(about.parties)
                self.head.extend(
                    [nn.Linear(inputs, HEAD_WIDTH), nn.ReLU(), nn.Linear(HEAD_WIDTH, about.outputs)]
                )

    def combine(self, embeddings: list[Tensor]) -> Tensor:
        """From every party's, in order, to the model's outputs."""
        if self.method.is_linear:
            return torch.stack(embeddings).sum(dim=0)
        outputs: Tensor = self.head(torch.cat(embeddings, dim=1))
        return outputs

    def save(self, path: Path) -> None:
        self.about.write(path, {name: own.clone() for name, own in self.state_dict().items()})

    @classmethod
    def load(cls, path: Path, model: str | None = None) -> Self:
        about = Description.read(path)
        if names_a_file(about.model) and not model:
            raise Refused(f"{path} was trained with --model {about.model}. Pass --model with your copy.")
        with torch.random.fork_rng(devices=[]):
            part = cls(about.model_copy(update={"model": model or about.model}), seed=0)
        try:
            part.load_state_dict(read_model(path))
        except RuntimeError:
            raise Refused(f"The weights in {path} do not fit --model {model or about.model}.") from None
        return part.eval()
