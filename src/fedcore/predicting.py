"""A saved model, ready for raw rows."""

import logging
import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from fedcore import extras
from fedcore.data import Rows, Samples
from fedcore.data.dataset import dataset_of
from fedcore.errors import Refused
from fedcore.explain.games import game_of
from fedcore.explaining import Explanation
from fedcore.models import build_model
from fedcore.pieces import names_a_file
from fedcore.preparation import Preparation, Target
from fedcore.preparing.encoding import FARTHEST, encode
from fedcore.preparing.public import read_unlabelled, usable_rows
from fedcore.runs.claim import MODEL
from fedcore.runs.model_file import VERTICAL_KEY, read_description, read_metadata, read_model
from fedcore.tables import Column, Reading
from fedcore.tables.column import Indices
from fedcore.tables.spelling import quoted
from fedcore.text import listing, summarise
from fedcore.training.evaluation import outputs_for
from fedcore.training.objectives import objective_for

if TYPE_CHECKING:
    from pandas import DataFrame

logger = logging.getLogger(__name__)

PREDICTION = "prediction"


@dataclass(frozen=True)
class Model:
    """`module` is the network, and `preparation` says how its inputs are made."""

    module: nn.Module
    preparation: Preparation

    def predict(
        self,
        data: "DataFrame | str | os.PathLike[str]",
        *,
        encoding: str | None = None,
        sheet: str | None = None,
    ) -> "DataFrame":
        """A `prediction` for every row, in order and with the frame's index, and any probabilities."""
        import pandas

        index = data.index if isinstance(data, pandas.DataFrame) else None
        columns = self.columns(self.read(data, Reading(encoding=encoding, sheet=sheet)))
        return pandas.DataFrame({column.name: _natural_values(column) for column in columns}, index=index)

    def explain(
        self,
        data: "DataFrame | str | os.PathLike[str]",
        *,
        encoding: str | None = None,
        sheet: str | None = None,
    ) -> Explanation:
        """Its `.importance`, `.shap` and `.row(0)` are worked out when they are first asked for."""
        samples = self.read(data, Reading(encoding=encoding, sheet=sheet))
        usable, rows = self._encoded(samples)
        index = np.arange(len(samples)) if isinstance(data, (str, os.PathLike)) else np.asarray(data.index)
        return Explanation(game_of(self.module, rows, self.preparation), samples, usable, index)

    def _encoded(self, samples: Samples) -> tuple[Indices, Rows]:
        """The rows that can be used, and their inputs."""
        usable = usable_rows(samples)
        rows = encode(samples, usable, torch.empty(len(usable)), self.preparation)
        self._remark_on_strangers(samples, rows.inputs)
        return usable, rows.for_model(self.module)

    def read(self, data: Any, reading: Reading) -> Samples:
        if isinstance(data, (str, os.PathLike)):
            return read_unlabelled(data, reading, self.preparation)
        if not hasattr(data, "iloc") or data.ndim != 2:
            raise Refused(f"The rows must be a pandas data frame or a path, not {type(data).__name__}.")
        from fedcore.tables.reading import from_frame

        return dataset_of(self.preparation.format + ":").from_table(from_frame(data))

    def columns(self, samples: Samples) -> list[Column]:
        """A molecule that cannot be read keeps its row, with gaps."""
        usable, rows = self._encoded(samples)
        outputs = outputs_for(self.module, rows, self.preparation.outputs)
        return predicted_columns(outputs, self.preparation.target, usable, len(samples))

    def _remark_on_strangers(self, samples: Samples, inputs: Tensor) -> None:
        """Another unit or another coding would otherwise give confident nonsense."""
        start = 0
        for feature in self.preparation.features:
            own, start = inputs[:, start : start + feature.width], start + feature.width
            if feature.kind == "category":
                column = samples.table[feature.name]
                unknown = np.flatnonzero(column.codes_in(feature.levels) == -2)
                if len(unknown):
                    values = listing(map(quoted, column.take(unknown).levels().spellings), most=3)
                    logger.warning(
                        "Column %s has values that the model does not know, and treats as gaps: %s.",
                        quoted(feature.name),
                        values,
                    )
            elif (own[:, 0].abs() >= 0.99 * FARTHEST * self.preparation.gain).float().mean() > 0.5:
                logger.warning(
                    "Column %s lies far outside the training data. Check its unit.", quoted(feature.name)
                )


def predicted_columns(outputs: Tensor, target: Target, usable: Indices, count: int) -> list[Column]:
    """For `count` rows, with gaps outside the `usable` ones."""
    objective = objective_for(target)

    def spread(values: Tensor, gap: float = np.nan) -> Any:
        every = np.full(count, gap)
        every[usable] = values.numpy()
        return every

    if not target.classes:
        return [Column(PREDICTION, "number", spread(objective.predictions(outputs)))]
    spellings = np.array([*target.classes, ""], object)
    codes = spread(objective.predictions(outputs), len(target.classes))
    chances = zip(target.classes, objective.probabilities(outputs).T, strict=True)
    return [
        Column(PREDICTION, "text", codes, spellings, np.full(len(spellings), np.nan)),
        *(Column(f"probability_{name}", "number", spread(p).astype(np.float32)) for name, p in chances),
    ]


def _natural_values(column: Column) -> Any:
    """Classes that are all numbers, or True and False, have that type, as the user's own column has."""
    if column.spellings is None:
        return column.values
    classes = column.spellings[:-1].tolist()
    typed: list[Any] = classes
    for parse in (int, float, {"True": True, "False": False}.__getitem__):
        try:
            if [str(parse(name)) for name in classes] == classes:
                typed = list(map(parse, classes))
        except (ValueError, KeyError):
            continue
    has_gaps = column.values.max() == len(classes)
    return np.array([*typed, None] if has_gaps or typed is classes else typed)[column.values]


def model_file(path: str | os.PathLike[str]) -> Path:
    return Path(path) / MODEL if Path(path).is_dir() else Path(path)


def load(path: str | os.PathLike[str], *, model: str | None = None) -> Model:
    """Open a run's model.safetensors, or the run's folder.

    Args:
        model: For a network of your own, FILE.py:function. A model file never runs code by itself.
    """
    if VERTICAL_KEY in read_metadata(file := model_file(path)):
        from fedcore.vertical.joined import join_parts

        joined = join_parts(file, model)
        return Model(joined.eval(), joined.preparation)
    weights = read_model(file)
    spec, preparation = read_description(file)
    if names_a_file(spec) and not model:
        raise Refused(f"{file} was trained with --model {spec}. Pass --model with your copy of that file.")
    if extra := dataset_of(preparation.format + ":").extra:
        extras.require(extra)
    with torch.random.fork_rng(devices=[]):
        module = build_model(model or spec, preparation, seed=0)
    try:
        module.load_state_dict(weights)
    except RuntimeError as error:
        raise Refused(
            f"The weights in {file} do not fit --model {model or spec}: {summarise(error)}"
        ) from None
    return Model(module.eval(), preparation)
