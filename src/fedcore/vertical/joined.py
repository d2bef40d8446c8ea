"""All parts of a vertical model in one place, as after an experiment: then it is a model like any other."""

from pathlib import Path

import torch
from torch import Tensor, nn

from fedcore.errors import Refused
from fedcore.preparation import InputSpec, Preparation
from fedcore.runs.claim import MODEL
from fedcore.vertical.part import Description, Part


class Joined(nn.Module):
    def __init__(self, parts: list[Part]) -> None:
        super().__init__()
        self.parts, self._holder = nn.ModuleList(parts), parts[0].about.holders[0]
        self._parts, columns = parts, [part.about.columns for part in parts]
        self._widths = [own.shape[0] if own else 0 for own in columns]
        target = parts[self._holder].about.target
        assert target
        features = tuple(feature for own in columns if own for feature in own.features)
        self.preparation = Preparation(format="table", inputs=InputSpec(), target=target, features=features)

    def forward(self, inputs: Tensor) -> Tensor:
        embeddings = [
            part.bottom(own * part.about.columns.gain if part.about.columns else torch.zeros(len(own), 1))
            for part, own in zip(self._parts, inputs.split(self._widths, dim=1), strict=True)
        ]
        return self._parts[self._holder].combine(embeddings)


def join_parts(file: Path, model: str | None) -> Joined:
    about = Description.read(file)
    if about.place is not None:
        raise Refused(
            f"{file} is one party's part of a model. To predict with the others, start "
            "`fedcore serve --predict RUN`, and have each run `fedcore predict` on its part and its file."
        )
    beside = {path: Description.read(path) for path in file.parent.glob(f"site-*/{MODEL}")}
    found = {own.place: path for path, own in beside.items() if own.run == about.run}
    if len(found) < len(about.parties):
        raise Refused(
            f"The parts of this model are with the parties. Start `fedcore serve --predict {file.parent}`, "
            "and have each run `fedcore predict` on its part and its file."
        )
    return Joined([Part.load(found[place], model) for place in range(len(about.parties))])
