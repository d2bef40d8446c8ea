"""One data set, as the sites of an experiment."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from fedcore.completion import make_job
from fedcore.data.columnwise import ROW_KEY, party_tables
from fedcore.data.dataset import LABEL, Parts, dataset_of
from fedcore.data.formats.generated import Synthetic
from fedcore.data.labels import strata
from fedcore.data.loading import load
from fedcore.data.partitions import NATURAL, PARTITIONS
from fedcore.data.samples import Holding, Roles, Samples, fingerprint, stacked_samples
from fedcore.data.splits import dealt_to_training, split
from fedcore.errors import Refused
from fedcore.job import EXPERIMENT_PARTIES, Job
from fedcore.pieces import Blame
from fedcore.presets import POOLED
from fedcore.randomness import generator
from fedcore.tables import Reading
from fedcore.tables.column import Indices
from fedcore.text import natural_order, plural

SKEWED = "dirichlet:alpha=0.5"


def hold(samples: Samples, seed: int, name: str) -> Holding:
    return split(samples, generator(seed, "split", name))


class Population(ABC):
    """`names` are the data's own for its sites, or else numbers."""

    def __init__(self, job: Job, names: Sequence[str] | None = None) -> None:
        self.job = job
        self.names = names or [str(number) for number in range(1, job.clients + 1)]

    @abstractmethod
    def samples(self, share: int) -> Samples: ...

    def holding(self, share: int) -> Holding:
        return hold(self.samples(share), self.job.seed, self.names[share])

    def as_trained(self, share: int) -> Holding:
        """The site's own holding, unless the job is the pooled baseline."""
        return self._pooled[share] if self.job.method == POOLED else self.holding(share)

    def training_rows(self, share: int) -> int | None:
        """If that is known without the rows themselves."""
        return None

    def together(self) -> tuple[Samples, list[Indices]]:
        """All rows, and which are each site's."""
        parts = [self.samples(share) for share in range(self.job.clients)]
        ends = np.cumsum(list(map(len, parts)))
        return stacked_samples(parts, self.job.data), np.split(np.arange(ends[-1]), ends[:-1])

    @cached_property
    def _pooled(self) -> list[Holding]:
        """The first site has every site's training and validation rows. Each keeps its own test rows."""
        whole, shares = self.together()
        splits = [[rows[part] for part in self.holding(share)[1:]] for share, rows in enumerate(shares)]
        train, validation = (np.concatenate([parts[fold] for parts in splits]) for fold in (0, 1))
        others = [Holding(whole, train[:0], train[:0], test) for *_, test in splits[1:]]
        return [Holding(whole, train, validation, splits[0][2]), *others]


class _AsFiled(Population):
    def __init__(self, job: Job, parts: Parts) -> None:
        super().__init__(job, sorted(parts, key=natural_order))
        self._parts = parts

    def samples(self, share: int) -> Samples:
        return self._parts[self.names[share]]


class _Divided(Population):
    def __init__(self, job: Job, whole: Samples, shares: list[Indices], names: Sequence[str] | None) -> None:
        super().__init__(job, names)
        self._whole, self._shares = whole, shares

    def samples(self, share: int) -> Samples:
        return self._whole.take(np.sort(self._shares[share]))

    def together(self) -> tuple[Samples, list[Indices]]:
        return self._whole, [np.sort(rows) for rows in self._shares]


class _Generated(Population):
    """A site's rows are made when they are asked for, so their number costs no memory."""

    def __init__(self, job: Job, recipe: Synthetic) -> None:
        super().__init__(job)
        self._recipe = recipe

    def samples(self, share: int) -> Samples:
        return self._recipe.site(self.job.seed, share)

    def training_rows(self, share: int) -> int | None:
        return (
            None if self.job.method == POOLED else dealt_to_training(self._recipe.size(self.job.seed, share))
        )


class ByColumns(Population):
    """The parties of vertical learning."""

    def __init__(self, job: Job, whole: Samples) -> None:
        super().__init__(job)
        self.key, self._tables = job.key or ROW_KEY, party_tables(whole, job)

    def samples(self, share: int) -> Samples:
        return Samples(self._tables[share])


class SharedSet:
    """A set that is loaded once, for every job that names it in the same way."""

    def __init__(
        self, job: Job, reading: Reading, spec: str | None = None, *, unlabelled: bool = False
    ) -> None:
        """`spec` is a site's own path to it. With `unlabelled`, it needs no target and loses no row."""
        self._dataset = dataset_of(job.data)
        self._is_generated = isinstance(self._dataset, Synthetic)
        self.parts = {} if self._is_generated else load(spec or job.data, job, reading, unlabelled=unlabelled)
        self._origins = self._find_origins(job) if self.parts else (None, [])

    def _find_origins(self, job: Job) -> tuple[Indices | None, list[str]]:
        """The sites' names, and each row's site unless the files say so."""
        if len(self.parts) != 1 and not job.site_column:
            return None, sorted(self.parts, key=natural_order)
        site = next(iter(self.parts.values())).roles.site
        if not site:
            return None, []
        levels = self.whole(job).table[site].levels()
        names = [*levels.spellings, "unknown"]
        used = sorted(np.unique(levels.codes), key=lambda code: natural_order(names[code].casefold()))
        renumbered = np.zeros(len(names), np.int64)
        renumbered[used] = np.arange(len(used))
        return renumbered[levels.codes], [names[code] for code in used]

    def whole(self, job: Job) -> Samples:
        return stacked_samples([self.parts[name] for name in sorted(self.parts, key=natural_order)], job.data)

    def fingerprint(self) -> str:
        return fingerprint(list(self.parts.values()))

    def complete(self, settings: Mapping[str, Any], clients: int) -> Job:
        """The job, with the partition and the number of clients that suit this set, unless they are given."""
        if (given := make_job(settings)).vertical:
            parties = {} if "clients" in settings else {"parties": EXPERIMENT_PARTIES}
            roles = next(iter(self.parts.values())).roles if self.parts else Roles(LABEL)
            return make_job(
                {**parties, **settings, "data": given.data, "target": roles.target, "event": roles.event}
            )
        sites = len(self._origins[1])
        partition = given.partition or (NATURAL if sites > 1 or self._is_generated else SKEWED)
        if partition == NATURAL and sites:
            clients = min(sites, self._dataset.clients or sites)
        return make_job({"clients": clients, **settings, "partition": partition})

    def divide(self, job: Job) -> Population:
        if job.vertical:
            if self._is_generated:
                raise Refused("Each synthetic client has its own labelling, so they have no rows in common.")
            return ByColumns(job, self.whole(job))
        spec = job.partition or SKEWED
        partition, (origins, names) = PARTITIONS.build(spec), self._origins
        if isinstance(self._dataset, Synthetic):
            population = _Generated(job, self._dataset)
            if spec == NATURAL:
                return population
            whole = population.together()[0]
        elif spec == NATURAL and origins is None and len(names) == job.clients:
            return _AsFiled(job, self.parts)
        else:
            whole = self.whole(job)
        if spec != NATURAL:
            labels, most, what = strata(whole), len(whole), "row"
        elif names:
            sizes = [len(self.parts[name]) for name in names] if origins is None else []
            labels = np.repeat(np.arange(len(names)), sizes) if origins is None else origins
            most, what = len(names), "site"
        else:
            raise Refused(
                f"--data {job.data} has no sites of its own. Name them with --site-column, "
                "or choose another --partition.",
                {"partition": SKEWED},
            )
        if job.clients > most:
            raise Refused(
                f"--data {job.data} has {plural(most, what)}, too few for --clients {job.clients}.",
                {"clients": most},
            )
        with Blame("partition", spec, Refused):
            shares = list(map(np.asarray, partition(labels, job.clients, generator(job.seed, "partition"))))
            each_once = np.array_equal(np.sort(np.concatenate(shares)), np.arange(len(whole)))
            if len(shares) != job.clients or not each_once or not all(map(len, shares)):
                raise ValueError(f"it must give each row to one of {job.clients} sites, and each site a row")
        return _Divided(job, whole, shares, names if what == "site" and most == job.clients else None)


class Shelf:
    """Keeps the last set that was opened, so that a comparison reads its files once."""

    def __init__(self, reading: Reading) -> None:
        self._reading = reading
        self._last: tuple[object, SharedSet] | None = None

    @staticmethod
    def key(job: Job) -> object:
        return job.data, job.target, job.event, job.task, job.site_column, job.image_size

    def open(self, job: Job) -> SharedSet:
        key = self.key(job)
        if not self._last or self._last[0] != key:
            self._last = None  # first, or two sets would be in memory
            self._last = key, SharedSet(job, self._reading)
        return self._last[1]
