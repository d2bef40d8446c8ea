"""FLamby's two tables (Ogier du Terrail et al. 2022), with its preparation and its split."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from fedcore.data.dataset import DATASETS, FOLD, SITE, Dataset, Parts
from fedcore.data.formats.files import files_like, one_file_like
from fedcore.data.samples import Samples
from fedcore.errors import BadData
from fedcore.job import Job
from fedcore.preparation import FLAG_SCALE, Feature, InputSpec, Preparation, Target
from fedcore.tables import Column, Reading, Table

HEART_COLUMNS = (
    *("age", "sex", "cp", "trestbps", "chol", "fbs", "restecg"),
    *("thalach", "exang", "oldpeak", "slope", "ca", "thal", "num"),
)
TRAIN_SHARE = 0.66
# Round figures for cardiac patients, as a centre and a spread. None is computed from the files.
USUAL = {"age": (55, 10), "chol": (220, 100), "oldpeak": (1, 1), "thalach": (140, 25), "trestbps": (130, 20)}
CODES = {"cp": "1234", "restecg": "012"}


def _from_the_code_book(name: str) -> Feature:
    if codes := CODES.get(name):
        return Feature(name=name, kind="category", levels=tuple(codes), shares=(1 / len(codes),) * len(codes))
    center, scale = USUAL.get(name, (0.5, FLAG_SCALE))
    return Feature(name=name, kind="number", center=center, scale=scale)


@DATASETS.register("heart")
class Heart(Dataset):
    """Fed-Heart-Disease: the four processed.*.data files of UCI's Heart Disease."""

    targets = ("disease",)
    categories = tuple(CODES)
    deals_its_fold = True
    public = Preparation(
        format="heart",
        inputs=InputSpec(),
        target=Target(name="disease", task="classification", classes=("0", "1")),
        features=tuple(map(_from_the_code_book, sorted(HEART_COLUMNS[:10]))),
    )

    def read(self, path: Path, reading: Reading, job: Job) -> Parts:
        files = files_like(path, "processed.*.data")
        return {
            file.name.removeprefix("processed.").partition(".")[0]: _hospital(_uci_table(file, reading))
            for file in files
        }

    def read_new(self, path: Path, reading: Reading, preparation: Preparation) -> Samples:
        if ".data" in path.suffixes:
            return Samples(_uci_table(path, reading))
        return super().read_new(path, reading, preparation)


def _uci_table(file: Path, reading: Reading) -> Table:
    from fedcore.tables.reading import read_table

    return read_table(file, replace(reading, header=HEART_COLUMNS))


def _hospital(table: Table) -> Samples:
    from sklearn.model_selection import train_test_split

    table = table.without("slope", "ca", "thal")
    table = table.take(np.flatnonzero(~np.isnan([column.numbers() for column in table]).any(axis=0)))
    if len(table) < 3:
        raise BadData(f"{table.source} has fewer than three complete rows.")
    ill = (table["num"].numbers() > 0).astype(int)
    _, test = train_test_split(
        np.arange(len(table)),
        train_size=TRAIN_SHARE,
        test_size=1.0 - TRAIN_SHARE,
        random_state=43,
        stratify=ill if np.bincount(ill, minlength=2).min() > 2 else None,
    )
    folds = np.where(np.isin(np.arange(len(table)), test), "test", "train")
    return Samples(
        table.without("num").adding(
            Column("disease", "number", ill.astype(float)), Column.of_text(FOLD, folds)
        )
    )


@DATASETS.register("tcga")
class Tcga(Dataset):
    """Fed-TCGA-BRCA: survival in six regions, from brca.csv and train_test_split.csv."""

    targets = ("T",)
    event = "E"

    def read(self, path: Path, reading: Reading, job: Job) -> Parts:
        from fedcore.tables.reading import read_table

        folder = path if path.is_dir() else path.parent
        patients = read_table(one_file_like(path, "brca.csv"), reading)
        chosen = read_table(one_file_like(folder, "train_test_split.csv"), replace(reading, expected=["pid"]))
        ids = patients["pid"].levels()
        rows = chosen["pid"].codes_in(ids.spellings)
        if (rows < 0).any():
            raise BadData(f"{chosen.source} names patients that {patients.source} lacks.")
        levels = chosen["fold2"].levels()
        folds, _, regions = np.array([key.partition("_") for key in levels.keys])[levels.codes].T
        table = patients.take(np.unique(ids.codes, return_index=True)[1][rows])
        sites = Column.of_text(SITE, np.char.add("region ", regions))
        return {"": Samples(table.adding(Column.of_text(FOLD, folds), sites))}
