"""`fedcore data split`: a folder for each site, and the job that goes with them."""

from pathlib import Path

import tomli_w

from fedcore.data.folders import write_share
from fedcore.data.population import Population
from fedcore.defaults import GENERATED, TABLE, split_data
from fedcore.job import DATA_OPTIONS, FORMAT


def write_folders(out: Path, population: Population) -> list[tuple[Path, str, int]]:
    """Each folder, with the data's own name for that site and its number of rows."""
    job, written = population.job, []
    data_format = split_data(job.data)[0]
    data_format = TABLE if data_format in GENERATED else data_format
    out.mkdir(parents=True, exist_ok=True)
    for share, name in enumerate(population.names):
        folder, samples = (
            out / f"Client_{share + 1:0{max(2, len(str(job.clients)))}}",
            population.samples(share),
        )
        write_share(folder, samples, data_format)
        written.append((folder, name, len(samples)))
    settings = job.model_dump(include=set(DATA_OPTIONS - {"partition"}), exclude_defaults=True)
    settings |= {"data": data_format, "clients": job.clients}
    settings |= {"target": samples.roles.target} if samples.roles.target else {}
    (out / "job.toml").write_text(tomli_w.dumps({"format": FORMAT, **settings}), encoding="utf-8")
    return written
