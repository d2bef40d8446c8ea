"""Medical images: a folder of pictures with a table of labels and sites, and MedMNIST's archives."""

import logging
import math
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePath
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedcore.data.dataset import DATASETS, FOLD, LABEL, SITE, Dataset, Parts
from fedcore.data.formats.files import one_file_like
from fedcore.data.inputs import Images
from fedcore.data.samples import Samples
from fedcore.data.splits import FOLDS
from fedcore.errors import BadData
from fedcore.job import Job
from fedcore.preparation import Preparation
from fedcore.tables import Column, Reading, Table
from fedcore.text import plural

logger = logging.getLogger(__name__)

SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp")
USUAL_SIDE = 224
IMAGE = "image"


@DATASETS.register("images")
class ImageFolder(Dataset):
    """Pictures with a table that gives each one's label and site, or in one folder for each class."""

    targets = ("target", LABEL, "dx", "diagnosis", "class")
    site_columns = (SITE, "center", "centre", "hospital", "dataset")
    augment = True

    def read(self, path: Path, reading: Reading, job: Job) -> Parts:
        from fedcore.tables.reading import read_table, tables_in

        folder = path if path.is_dir() else path.parent
        tables = [read_table(file, reading) for file in (tables_in(path) if path.is_dir() else [path])]
        if not (files := image_files(folder)):
            return {"": _from_pixel_table(tables, folder)}
        table, files = _listed(tables, files, folder) if tables else (_by_folder(files, folder), files)
        return {"": Samples(table, _load_all(files, job.image_size or min(USUAL_SIDE, _side(min(files)))))}

    def read_new(self, path: Path, reading: Reading, preparation: Preparation) -> Samples:
        if files := image_files(path):
            return samples_of_files(files, path, preparation.shape[1])
        if path.is_dir():
            from fedcore.tables.reading import read_table, tables_in

            return _from_pixel_table([read_table(file, reading) for file in tables_in(path)], path)
        return super().read_new(path, reading, preparation)

    def from_table(self, table: Table) -> Samples:
        return _from_pixel_table([table], table.source)


def image_files(path: Path) -> list[Path]:
    files = sorted(path.rglob("*")) if path.is_dir() else [path]
    return [file for file in files if file.suffix.lower() in SUFFIXES and not file.name.startswith(".")]


def samples_of_files(files: list[Path], root: Path, side: int, mode: str = "RGB") -> Samples:
    names = [file.name if file == root else file.relative_to(root).as_posix() for file in files]
    return Samples(Table([Column.of_text(IMAGE, names)], len(files), str(root)), _load_all(files, side, mode))


def _by_folder(files: list[Path], root: Path) -> Table:
    """CLASS/picture, with SITE/ or train/ and test/ in front if wanted."""
    paths = [file.relative_to(root).parts[:-1] for file in files]
    if len(set(map(len, paths))) > 1 or not paths[0]:
        raise BadData(f"{root} has no table of labels. Add one, or put each class's pictures in one folder.")
    *outer, classes = zip(*paths, strict=True)
    columns = [Column.of_text(FOLD if set(map(str.lower, n)) <= FOLDS.keys() else SITE, n) for n in outer]
    return Table([Column.of_text(LABEL, classes), *columns], len(files), str(root))


def _listed(tables: list[Table], files: list[Path], root: Path) -> tuple[Table, list[Path]]:
    """The table whose column names the most pictures, by path, name or stem; and those pictures."""
    known: dict[str, Path | None] = {}
    for file in files:
        for name in {file.relative_to(root).as_posix().lower(), file.name.lower(), file.stem.lower()}:
            known[name] = None if name in known else file  # a name that two pictures share names neither

    def pictures(column: Column) -> list[Path | None]:
        places, spellings = column.spelt()
        names = [spelling.lower().replace("\\", "/") for spelling in spellings]
        named = [known.get(name) or known.get(PurePath(name).name) for name in names]
        return [named[place] for place in places]

    candidates = ((table, pictures(column)) for table in tables for column in table)
    table, found = max(candidates, key=lambda candidate: len(set(candidate[1]) - {None}))
    rows = np.flatnonzero([file is not None for file in found])
    if not len(rows):
        raise BadData(
            f"No table in {root} has a column with the names of its pictures, such as {files[0].name}."
        )
    if lacking := len(table) - len(rows):
        logger.warning("%s: left out %s whose picture is not here.", table.source, plural(lacking, "row"))
    return table.take(rows), [file for file in found if file]


def _from_pixel_table(tables: list[Table], path: object) -> Samples:
    """A row of pixels for each picture, with the labels in it or in another table of the same length."""
    for table in tables:
        pixels = [column for key, column in table.columns.items() if key.startswith("pixel")]
        for channels in (1, 3) if pixels else ():
            if (side := math.isqrt(len(pixels) // channels)) ** 2 * channels == len(pixels):
                values = np.column_stack([column.numbers() for column in pixels])
                if not (values.min() >= 0 and 1 < values.max() <= 255):
                    raise BadData(f"{table.source} must have a value from 0 to 255 for every pixel.")
                described = next((t for t in tables if t is not table and len(t) == len(table)), table)
                images = _channels_first(values.astype(np.uint8).reshape(-1, side, side, channels))
                return Samples(described.without(*(column.name for column in pixels)), images)
    raise BadData(f"{path} holds no image ({', '.join(SUFFIXES)}), and no table of pixels.")


def _channels_first(pixels: NDArray[Any]) -> Images:
    return Images(pixels[:, None] if pixels.ndim == 3 else np.ascontiguousarray(pixels.transpose(0, 3, 1, 2)))


def _side(file: Path) -> int:
    return int(min(_load(file, None, "RGB").shape[:2]))


def _load_all(files: list[Path], side: int, mode: str = "RGB") -> Images:
    pixels = np.empty((len(files), len(mode), side, side), np.uint8)

    def load(index: int) -> None:
        pixels[index] = np.atleast_3d(_load(files[index], side, mode)).transpose(2, 0, 1)

    with ThreadPoolExecutor() as threads:
        list(threads.map(load, range(len(files))))
    return Images(pixels)


def _load(file: Path, side: int | None, mode: str) -> NDArray[Any]:
    from PIL import Image, ImageOps

    try:
        with Image.open(file) as stored:
            stored.draft(None, (2 * side, 2 * side) if side else None)  # a JPEG decodes faster at a fraction
            image = ImageOps.exif_transpose(stored)
        if image.mode.startswith(("I", "F")):  # converting would clip everything above 255
            deep = np.asarray(image, np.float32)
            image = Image.fromarray((255 * (deep - deep.min()) / (np.ptp(deep) or 1)).astype(np.uint8))
        image = image.convert(mode)
        return np.asarray(image.resize((side, side), Image.Resampling.BILINEAR) if side else image)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise BadData(f"{file} cannot be read as an image ({error}). Replace or remove it.") from None


@DATASETS.register("medmnist")
class MedMnist(ImageFolder):
    """One of MedMNIST's two-dimensional .npz archives (Yang et al. 2023), with its own split."""

    augment = False  # some of its classes differ only in being left or right

    def read(self, path: Path, reading: Reading, job: Job) -> Parts:
        return {"": _read_archive(one_file_like(path, "*.npz"))}

    def read_new(self, path: Path, reading: Reading, preparation: Preparation) -> Samples:
        if path.suffix == ".npz" or any(path.glob("*.npz")):
            return _read_archive(one_file_like(path, "*.npz"))
        return super().read_new(path, reading, preparation)


def _read_archive(file: Path) -> Samples:
    folds = ("train", "val", "test")
    try:
        with np.load(file, allow_pickle=False) as archive:
            images, labels = ([archive[f"{fold}_{what}"] for fold in folds] for what in ("images", "labels"))
        pixels, label = np.concatenate(images), np.concatenate(labels).reshape(sum(map(len, images)), -1)
    except (OSError, ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile):
        raise BadData(
            f"{file} is not a MedMNIST archive, with train_images, train_labels and so on."
        ) from None
    if label.shape[1] > 1 or pixels.dtype != np.uint8 or pixels.shape[3:] not in ((), (1,), (3,)):
        raise BadData(f"{file} holds volumes, or several labels for each image. Choose another MedMNIST set.")
    fold = Column.of_text(FOLD, np.repeat(folds, list(map(len, images))))
    table = Table([Column(LABEL, "number", label[:, 0].astype(float)), fold], len(label), str(file))
    return Samples(table, _channels_first(pixels))
