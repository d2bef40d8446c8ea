"""The run, as an aggregator sees it."""

from collections.abc import Mapping

from torch import Tensor

from fedcore.job import Job
from fedcore.layout import Layout, Tensors, Weights
from fedcore.programs.run import Run


class RunOverview:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._counted_at: object = None
        self._rows: dict[str, int] = {}

    @property
    def job(self) -> Job:
        return self._run.job

    @property
    def layout(self) -> Layout:
        return self._run.model.layout

    @property
    def frozen(self) -> Tensors:
        return self._run.origin.frozen

    @property
    def weights(self) -> Tensor:
        return self._run.model.weights.trainable

    @property
    def model(self) -> Weights:
        return self._run.model.weights

    @property
    def version(self) -> int:
        return self._run.model.version

    @property
    def rounds(self) -> int:
        return self._run.progress.rounds

    @property
    def updates(self) -> int:
        return self._run.progress.updates

    @property
    def rows(self) -> Mapping[str, int]:
        self._count()
        return self._rows

    @property
    def all_rows(self) -> int:
        self._count()
        return self._all_rows

    def _count(self) -> None:
        """Only when the members or the round have changed: an update must cost nothing for an idle site."""
        roster = self._run.roster
        if self._counted_at != (now := (self.rounds, roster.changes)):
            sites = [roster.sites[site_id] for site_id in sorted(roster.members)]
            before, self._rows = self._rows, {site.id: roster.credible_rows(site) for site in sites}
            if self._run.books and self._rows != before:  # a replay must see the same
                self._run.books.add("members", rows=self._rows)
            self._counted_at, self._all_rows = now, sum(self._rows.values())
