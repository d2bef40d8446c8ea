"""A site's half of preparation. Everything that leaves a site about its data is made here."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from fedcore.data import Holding
from fedcore.data.dataset import dataset_of
from fedcore.data.identifiers import (
    VARIED,
    counts_rows,
    is_named_identifier,
    is_named_prose,
    runs_in_blocks,
    subjects,
)
from fedcore.data.inputs import Images
from fedcore.data.labels import holds_classes, holds_codes
from fedcore.errors import BadData
from fedcore.job import Job
from fedcore.preparation import (
    MAX_CLASSES,
    MAX_VALUE_LENGTH,
    Feature,
    Finding,
    Levels,
    Outline,
    Preparation,
    Question,
    Sums,
)
from fedcore.preparing.encoding import column_of, labels_of
from fedcore.preparing.moments import COMMON, FEWEST_VALUES, Moments, moments_of
from fedcore.tables import Column, name_key, value_key
from fedcore.tables.spelling import quoted, tidy

MOST_LEVELS = 64
IMAGES_AT_ONCE = 256


class Inspector:
    """Statistics come from training rows alone, so that the test rows stay unseen."""

    def __init__(self, holding: Holding, job: Job) -> None:
        self._samples, self._train = holding.samples, holding.train
        self._table, self._roles = holding.samples.table, holding.samples.roles
        self._dropped = set(map(name_key, job.drop))
        self._categories = set(map(name_key, job.category))
        self._numbers = set(map(name_key, job.number))
        self._has_fixed_classes = dataset_of(job.data).benign is not None  # as CICIDS2017's attacks are
        self._rows = len(holding.train)
        self._is_tiny = len(holding.train) < FEWEST_VALUES

    def answer(self, question: Question, draft: Preparation | None) -> Outline | Levels | Sums:
        if question == "outline" or draft is None:
            return self.outline()
        return self.levels(draft) if question == "levels" else self.sums(draft)

    def outline(self) -> Outline:
        target = self._table[self._roles.target]
        aside = self._dropped | {name_key(name) for name in self._roles if name}
        columns: list[tuple[str, Finding]] = [
            (column.name, "set aside" if key in aside else self._judge(column))
            for key, column in self._table.columns.items()
            if not self._samples.inputs
        ]
        kind: Finding = "code" if target.kind == "number" and holds_classes(target) else target.kind
        return Outline(
            rows=self._rows,
            inputs=self._samples.spec,
            target=(target.name, kind),
            columns=tuple(columns),
        )

    def _judge(self, column: Column) -> Finding:
        if name_key(column.name) in self._categories:
            return "text"
        if name_key(column.name) in self._numbers:
            return "number"
        return self._judge_values(column)

    def _judge_values(self, column: Column) -> Finding:
        if is_named_identifier(column) or counts_rows(column) or runs_in_blocks(column):
            return "identifier"
        if column.kind != "text":
            return "code" if holds_codes(column, VARIED) else column.kind
        if is_named_prose(column):
            return "free text"
        levels = column.levels()
        counts = np.sort(np.bincount(levels.codes[levels.codes >= 0]))[-MOST_LEVELS:]
        filled = (levels.codes >= 0).sum()
        if len(levels.keys) > VARIED and counts[counts >= COMMON].sum() < filled / 2:
            return (
                "free text" if sum(" " in key for key in levels.keys) > len(levels.keys) / 2 else "identifier"
            )
        return "text"

    def levels(self, draft: Preparation) -> Levels:
        classes = self._classes() if draft.target.task == "classification" else ()
        return Levels(features=tuple(map(self._common_values, draft.features)), classes=classes)

    def _classes(self) -> tuple[str, ...]:
        target = self._table[self._roles.target]
        classes = target.levels().spellings
        if len(classes) > min(MAX_CLASSES, max(VARIED, len(target) // 3)) or is_named_identifier(target):
            problem = f"column {quoted(target.name)} has too many different values to hold classes"
            advice = (
                "Choose another --target; or if it is a quantity, correct the cells that are not numbers."
            )
            raise BadData(f"The {problem}. {advice}", f"its {problem}")
        _check_letter_case(target)
        if not self._has_fixed_classes:
            _check_for_remarks(target)
        return tuple(_short(classes, target))

    def _common_values(self, feature: Feature) -> tuple[str, ...]:
        column = column_of(self._table, feature)
        if feature.kind != "category" or self._is_tiny or self._judge(column) not in ("text", "code"):
            return ()
        _check_letter_case(column)
        levels = column.levels()
        codes = levels.codes[self._train]
        if self._subjects is not None:  # one patient's many visits do not make a value common
            codes = np.unique(np.stack([codes, self._subjects[self._train]]), axis=1)[0]
        counts = np.bincount(codes[codes >= 0], minlength=len(levels.keys))
        common = sorted(np.flatnonzero(counts >= COMMON), key=lambda code: (-counts[code], levels.keys[code]))
        values = (levels.spellings[code] for code in common[:MOST_LEVELS])
        return tuple(sorted(value for value in values if len(value) <= MAX_VALUE_LENGTH))

    @cached_property
    def _subjects(self) -> np.ndarray[tuple[int], np.dtype[np.int64]] | None:
        return subjects(self._table)

    def sums(self, draft: Preparation) -> Sums:
        labels = labels_of(self._samples, draft.target).numpy()[self._train]
        target: Sequence[float]
        if draft.target.task == "classification":
            target = np.bincount(labels[: 0 if self._is_tiny else None], minlength=draft.outputs).tolist()
        else:
            target = moments_of(np.log1p(labels[:, 0]) if draft.target.task == "survival" else labels)
        if isinstance(self._samples.inputs, Images):
            return Sums(features=self._pixel_sums(self._samples.inputs, draft), target=tuple(target))
        if self._samples.inputs and draft.inputs.kind in ("nodes", "graphs"):
            nodes = self._samples.inputs.take(self._train[: 0 if self._is_tiny else None]).values
            columns = [*nodes.T, *[np.zeros(len(nodes))] * draft.shape[0]][: draft.shape[0]]
            return Sums(features=tuple(map(moments_of, columns)), target=tuple(target))
        return Sums(features=tuple(map(self._feature_sums, draft.features)), target=tuple(target))

    def _feature_sums(self, feature: Feature) -> tuple[float, ...]:
        """For a category: the rows with none of its levels, then with each, if they are common here."""
        column = column_of(self._table, feature)
        if feature.kind != "category":
            return moments_of(column.numbers(feature.kind)[self._train])
        codes = column.take(self._train).codes_in(feature.levels).clip(min=-1)
        counts = np.bincount(codes + 1, minlength=len(feature.levels) + 1)
        common = set(map(value_key, self._common_values(feature)))
        told = [counts[0] >= FEWEST_VALUES, *(value_key(level) in common for level in feature.levels)]
        return tuple((counts * told).tolist())

    def _pixel_sums(self, images: Images, draft: Preparation) -> tuple[Moments, ...]:
        sums = np.zeros((draft.shape[0], 3))
        for start in range(0, 0 if self._is_tiny else len(self._train), IMAGES_AT_ONCE):
            pixels = images.fitted(self._train[start : start + IMAGES_AT_ONCE], draft.inputs)
            for channel, values in enumerate(pixels.transpose(0, 1)):
                sums[channel] += values.flatten().bincount(minlength=256).numpy() @ _POWERS
        return tuple(Moments(count, total=total, squares=squares) for count, total, squares in sums)


_POWERS = np.vander(np.arange(256) / 255, 3, increasing=True)


def _short(classes: list[str], column: Column) -> list[str]:
    if max(map(len, classes)) > MAX_VALUE_LENGTH:
        problem = f"column {quoted(column.name)} has a class of over {MAX_VALUE_LENGTH} characters"
        raise BadData(f"The {problem}. Shorten it.", f"its {problem}")
    return sorted(classes)


def _check_for_remarks(target: Column) -> None:
    """Classes leave the site however rare they are, so a note typed into a label must not pass for one."""
    levels = target.levels()
    counts = np.bincount(levels.codes[levels.codes >= 0])
    usual = max(
        (len(key) for key, count in zip(levels.keys, counts, strict=True) if count >= COMMON), default=20
    )
    for spelling, count in zip(levels.spellings, counts, strict=True):
        if count == 1 and len(spelling) > 1.5 * usual + 15:
            problem = f"column {quoted(target.name)} has a remark where a class should be"
            raise BadData(
                f"The {problem}: {quoted(spelling)}. Leave only the class in that cell.", f"its {problem}"
            )


def _check_letter_case(column: Column) -> None:
    """Case is taken for an accident of typing, but in genotypes (AA, Aa, aa) or an alphabet it is not."""
    places, spellings = column.spelt()
    short = {text for place in np.unique(places) if 0 < len(text := tidy(spellings[place])) <= 2}
    folded = {text.casefold() for text in short}
    if len(short) - len(folded) >= 10 or (len(short) >= 3 and len(folded) == 1 and not folded & {"no", "na"}):
        problem = f"column {quoted(column.name)} has values that differ only in letter case"
        raise BadData(f"The {problem}, and would be read as one. Rename them.", f"its {problem}")
