from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import ClassVar

from fedcore.data.samples import Samples
from fedcore.defaults import GENERATED, split_data
from fedcore.job import Job
from fedcore.pieces import Slot
from fedcore.preparation import InputSpec, Preparation, Target
from fedcore.tables import Reading, Table

SITE = "site"
LABEL = "label"
FOLD = "fold"

# A set as its files divide it, by the name of the site. One that is not divided has the one name "".
Parts = dict[str, Samples]


class Dataset(ABC):
    """A format of data."""

    # Columns that play these parts, unless the job names others. The first that is there counts.
    targets: ClassVar[tuple[str, ...]] = (LABEL,)
    site_columns: ClassVar[tuple[str, ...]] = (SITE,)
    event: ClassVar[str | None] = None
    categories: ClassVar[tuple[str, ...]] = ()

    benign: ClassVar[str | None] = None  # the class that is not an attack
    clients: ClassVar[int | None] = None  # how many to form by default, if not one for each natural site
    preparation: ClassVar[Preparation | None] = None  # if it is known without asking the sites
    public: ClassVar[Preparation | None] = None  # a rougher one from common knowledge, for private runs
    node_features: ClassVar[Mapping[str, int]] = {}  # their names and widths, if the format fixes them
    deals_its_fold: ClassVar[bool] = False  # by a draw over all rows, so the fold is no part of a row
    augment: ClassVar[bool] = False
    extra: ClassVar[str | None] = None

    @abstractmethod
    def read(self, path: Path, reading: Reading, job: Job) -> Parts: ...

    def read_new(self, path: Path, reading: Reading, preparation: Preparation) -> Samples:
        """Rows to predict for: every one, in the file's order."""
        from fedcore.tables.reading import read_table

        return self.from_table(read_table(path, reading))

    def from_table(self, table: Table) -> Samples:
        return Samples(table)


DATASETS: Slot[Dataset] = Slot("data", base=Dataset)


def dataset_of(spec: str) -> Dataset:
    name, _ = split_data(spec)
    return DATASETS.build(spec if name in GENERATED else name)


def numbered_classes(name: str, inputs: InputSpec, classes: int) -> Preparation:
    target = Target(name=LABEL, task="classification", classes=tuple(map(str, range(classes))))
    return Preparation(format=name, inputs=inputs, target=target)
