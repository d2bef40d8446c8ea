from pathlib import Path

from fedcore.data.dataset import DATASETS, Dataset, Parts
from fedcore.data.samples import Samples
from fedcore.defaults import TABLE
from fedcore.errors import BadData
from fedcore.job import Job
from fedcore.tables import Reading


@DATASETS.register(TABLE)
class Tables(Dataset):
    """A table file, or a folder with one table, or one subfolder, for each site."""

    targets = ()
    site_columns = ()

    def read(self, path: Path, reading: Reading, job: Job) -> Parts:
        from fedcore.tables.reading import SUFFIXES, read_table, tables_in
        from fedcore.tables.source import plain_name

        if not path.is_dir():
            return {"": Samples(read_table(path, reading))}
        files: dict[str, Path] = {}
        for file in tables_in(path) or tables_in(path, "*/*"):
            site = plain_name(file).stem if file.parent == path else file.parent.name
            if files.setdefault(site, file) != file:
                raise BadData(f"{files[site]} and {file} are both tables of site {site}. Keep one.")
        if not files:
            raise BadData(
                f"{path} holds no table ({', '.join(SUFFIXES)}). "
                "For other data, put its format in front, as in images:PATH."
            )
        return {site: Samples(read_table(file, reading)) for site, file in files.items()}
