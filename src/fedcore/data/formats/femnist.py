"""FEMNIST, as LEAF's scripts write it (Caldas et al. 2018)."""

import logging
import string
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedcore.data.dataset import DATASETS, FOLD, LABEL, SITE, Dataset, Parts, numbered_classes
from fedcore.data.formats.files import files_like
from fedcore.data.formats.images import image_files, samples_of_files
from fedcore.data.inputs import Images
from fedcore.data.samples import Samples
from fedcore.errors import BadData
from fedcore.job import Job
from fedcore.preparation import InputSpec, Preparation
from fedcore.tables import Column, Reading, Table
from fedcore.text import plural

logger = logging.getLogger(__name__)

SHAPE = (1, 28, 28)
CLASSES = len(string.digits + string.ascii_letters)


@DATASETS.register("femnist")
class Femnist(Dataset):
    """Handwritten characters in LEAF's JSON files, with one site for each writer."""

    preparation = numbered_classes("femnist", InputSpec(kind="images", shape=SHAPE), CLASSES)

    def read(self, path: Path, reading: Reading, job: Job) -> Parts:
        files = files_like(path, "*.json")
        # LEAF leaves its intermediate copies of the same images beside the final ones.
        split = [file for file in files if file.parent.name in ("train", "test")]
        return {"": _read_all(split or files, path, with_folds=bool(split), drop_corrupt=True)}

    def read_new(self, path: Path, reading: Reading, preparation: Preparation) -> Samples:
        if pictures := image_files(path):
            samples = samples_of_files(pictures, path, side=SHAPE[1], mode="L")
            assert samples.inputs
            return Samples(samples.table, Images(255 - samples.inputs.values))
        return _read_all(files_like(path, "*.json"), path, with_folds=False, drop_corrupt=False)


def _read_all(files: list[Path], path: Path, *, with_folds: bool, drop_corrupt: bool) -> Samples:
    found = [(file.parent.name, *writer) for file in files for writer in _writers(file, drop_corrupt)]
    if not found:
        raise BadData(f"{path} holds no usable image.")
    folds, writers, images, labels = zip(*found, strict=True)
    counts = list(map(len, labels))
    columns = [
        Column(LABEL, "number", np.concatenate(labels)),
        Column.of_text(SITE, np.repeat(writers, counts)),
    ]
    columns += [Column.of_text(FOLD, np.repeat(folds, counts))] if with_folds else []
    return Samples(Table(columns, sum(counts), str(path)), Images(np.concatenate(images)))


def _writers(file: Path, drop_corrupt: bool) -> Iterator[tuple[str, NDArray[Any], NDArray[Any]]]:
    import orjson

    from fedcore.tables.source import opened

    corrupt = 0
    try:
        with opened(file) as stream:
            writers = orjson.loads(stream.read())["user_data"]
        for name, own in writers.items():
            whole = [pair for pair in zip(own["x"], own["y"], strict=True) if len(pair[0] or ()) == 28 * 28]
            pixels = np.array([x for x, _ in whole], np.float32).reshape(-1, *SHAPE)
            labels = np.array([y for _, y in whole], np.float32)
            sound = ((pixels >= 0) & (pixels <= 1)).all(axis=(1, 2, 3)) & np.isin(labels, range(CLASSES))
            corrupt += len(own["y"]) - int(sound.sum())
            if sound.any():  # paper is 1 in the files; a network learns far better when ink is
                yield name, ((1 - pixels[sound]) * 255).round().astype(np.uint8), labels[sound]
    except (ValueError, KeyError, TypeError, AttributeError):
        raise BadData(f"{file} is not LEAF's JSON, with x and y for each writer under 'user_data'.") from None
    if corrupt and not drop_corrupt:
        raise BadData(f"{file} has {plural(corrupt, 'damaged image')}. Remove them.")
    if corrupt:
        logger.warning("%s: left out %s.", file, plural(corrupt, "damaged image"))
