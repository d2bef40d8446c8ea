"""CICIDS2017 (Sharafaldin et al. 2018), in each of the layouts in which it circulates."""

import logging
import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedcore.data.dataset import DATASETS, LABEL, Dataset, Parts
from fedcore.data.samples import Samples
from fedcore.errors import BadData
from fedcore.job import Job
from fedcore.tables import Column, Reading, Table
from fedcore.tables.column import Indices
from fedcore.tables.table import aligned, stacked_tables
from fedcore.text import plural

logger = logging.getLogger(__name__)

# They would give away the attacker's machine or the hour of the attack.
NOT_FEATURES = ("Flow ID", "Source IP", "Source Port", "Destination IP", "Timestamp", "External IP")
DAY = re.compile(r"(?i)(mon|tues|wednes|thurs|fri)day")
FAMILIES = {"DoS": r"D?DoS\b.*", "WebAttack": r"Web ?Attack.*", "BruteForce": r"Brute ?Force|.*-Patator"}


@DATASETS.register("cicids")
class Cicids(Dataset):
    """CICIDS2017's network flows: a file, or a folder of them, with one site for each day."""

    benign = "BENIGN"

    def read(self, path: Path, reading: Reading, job: Job) -> Parts:
        from fedcore.tables.reading import read_table, tables_in

        files = tables_in(path, "**/*") if path.is_dir() else [path]
        if not files:
            raise BadData(f"{path} holds no table. `fedcore data fetch cicids` says how to get the set.")
        tables = _alike([read_table(file, reading).without(*NOT_FEATURES) for file in files])
        sites: dict[str, list[Table]] = defaultdict(list)
        kept = _first_occurrences(tables)
        if repeats := sum(map(len, tables)) - sum(map(len, kept)):
            logger.info("%s: left out %s.", path, plural(repeats, "repeated row"))
        for file, rows in zip(files, kept, strict=True):
            table, day = tables.pop(0), DAY.search(file.name)
            if len(rows):
                sites[day[0].capitalize() if day else file.name.partition(".")[0]].append(
                    _shrunk(table, rows)
                )
        return {site: Samples(stacked_tables(sites.pop(site), f"{path} ({site})")) for site in list(sites)}


def _alike(tables: list[Table]) -> list[Table]:
    """With the columns that most have, and one spelling of the labels."""
    labels = [table[LABEL] for table in tables]
    # Some copies name only the family of an attack. The other files' labels must then be as coarse.
    coarse = any(spelling in FAMILIES for label in labels for spelling in label.spelt()[1])
    alike = []
    for table, label in zip(aligned(tables), labels, strict=True):
        if label.spellings is not None:
            label = replace(label, spellings=np.array([_attack(s, coarse) for s in label.spellings], object))
        alike.append(table.adding(label))
    return alike


def _attack(label: str, coarse: bool) -> str:
    label = re.sub(
        r"(?i)(?<=web attack)[^a-z]+(?=[a-z])", " - ", label
    )  # the dash is garbled in several ways
    families = (family for family, members in FAMILIES.items() if coarse and re.fullmatch(members, label))
    return next(families, label)


def _first_occurrences(tables: list[Table]) -> list[Indices]:
    """For each table, the rows that no earlier row equals. Rows are compared by a 64-bit hash."""
    hashes = []
    filled = [key for key in sorted(tables[0].columns) if all(t.columns[key].kind != "empty" for t in tables)]
    for table in tables:
        mixed = np.zeros(len(table), np.uint64)
        for key in filled:
            mixed ^= _bits(table.columns[key])
            mixed *= np.uint64(0x9E3779B97F4A7C15)
            mixed ^= mixed >> np.uint64(29)
        hashes.append(mixed)
    first = np.zeros(sum(map(len, hashes)), bool)
    first[np.unique(np.concatenate(hashes), return_index=True)[1]] = True
    return [np.flatnonzero(part) for part in np.split(first, np.cumsum(list(map(len, hashes)))[:-1])]


def _bits(column: Column) -> np.ndarray[tuple[int], np.dtype[np.uint64]]:
    if column.kind == "text" or column.problem:
        levels = column.levels()
        return np.array([*map(hash, levels.keys), 0], np.int64).view(np.uint64)[levels.codes]
    numbers = np.nan_to_num(
        column.numbers(column.kind).astype(np.float32), nan=-np.inf
    )  # copies round otherwise
    return numbers.view(np.uint32).astype(np.uint64)


def _shrunk(table: Table, rows: Indices) -> Table:
    """`take`, freeing each column as it goes, so that the set is never in memory twice."""
    return Table([table.columns.pop(key).take(rows) for key in list(table.columns)], len(rows), table.source)
