"""Which rows a site works on. It opens only what its own operator has named."""

from fedcore.data import Holding
from fedcore.data.population import SharedSet, hold
from fedcore.defaults import GENERATED, TABLE, sites_bring_their_own, split_data
from fedcore.errors import BadData, Refused
from fedcore.job import Job
from fedcore.messages import Welcome
from fedcore.tables import Reading


def own_holding(site: str, spec: str | None, reading: Reading, job: Job, welcome: Welcome) -> Holding:
    """All of `spec`; or, if that is a copy of the set that the server divides, the site's share of it."""
    data_format = split_data(job.data)[0]
    if data_format in GENERATED:
        if spec:
            raise BadData(
                f"The server trains on {data_format}, so this site's --data would go unused. "
                "Start the server with --target and the column to predict.",
                "it has data of its own, and the job has no --target",
            )
        return _share_of(SharedSet(job, reading), job, welcome)
    if not spec:
        example = "FILE" if sites_bring_their_own(job.data) else "and the path of your copy"
        raise Refused(f"The job trains on {data_format} data. Join with --data {example}.")
    own_format, path = split_data(spec)
    if own_format not in (TABLE, data_format):
        raise Refused(f"The job trains on {data_format} data. Or start the server with --data {own_format}.")
    own = SharedSet(job, reading, f"{data_format}:{path}")
    if welcome.fingerprint and own.fingerprint() == welcome.fingerprint:
        return _share_of(own, job, welcome)
    return hold(own.whole(job), job.seed, site)


def _share_of(shared: SharedSet, job: Job, welcome: Welcome) -> Holding:
    if welcome.share >= job.clients:
        raise Refused(f"The server gave this site share {welcome.share + 1} of only {job.clients}.")
    return shared.divide(job).holding(welcome.share)
