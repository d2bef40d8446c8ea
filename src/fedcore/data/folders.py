"""A set as one folder for each site: what `fedcore data split` writes, and `--data` reads."""

from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from fedcore.data.dataset import Parts
from fedcore.data.inputs import INPUTS, Vectors
from fedcore.data.samples import Samples
from fedcore.defaults import TABLE
from fedcore.errors import BadData
from fedcore.tables import Column, Reading

FORMAT = "1"
ROWS = "data.csv"
SHARE = "share.safetensors"  # images or graphs, if there are any; its metadata names the format


def write_share(folder: Path, samples: Samples, data_format: str) -> None:
    from fedcore.tables.writing import write_csv

    folder.mkdir(mode=0o700)
    columns = list(samples.table)
    if isinstance(samples.inputs, Vectors):
        columns = [
            Column(f"x{n:02}", "number", x) for n, x in enumerate(samples.inputs.values.T, start=1)
        ] + columns
    with (folder / ROWS).open("w", encoding="utf-8", newline="") as file:
        write_csv(file, columns)
    if data_format != TABLE:
        arrays = samples.inputs.arrays if samples.inputs else {}
        metadata = {"fedcore_share": FORMAT, "data": data_format, "inputs": samples.spec.kind}
        save_file({name: np.ascontiguousarray(a) for name, a in arrays.items()}, folder / SHARE, metadata)


def read_shares(path: Path, data_format: str, reading: Reading) -> Parts:
    """One site's folder, or a folder of them. Empty if `path` is neither."""
    if (path / SHARE).is_file():
        return {"": _read_share(path, data_format, reading)}
    return {
        file.parent.name: _read_share(file.parent, data_format, reading) for file in path.glob(f"*/{SHARE}")
    }


def _read_share(folder: Path, data_format: str, reading: Reading) -> Samples:
    from fedcore.tables.reading import read_table

    try:
        with safe_open(folder / SHARE, "np") as file:
            metadata = file.metadata() or {}
            if metadata["fedcore_share"] != FORMAT:
                raise BadData(f"{folder} was written by a newer fedcore. Upgrade to read it.")
            arrays = {name: file.get_tensor(name) for name in list(file.keys())}
        inputs = INPUTS[metadata["inputs"]](**arrays) if arrays else None
    except (OSError, SafetensorError, KeyError, TypeError):
        raise BadData(f"{folder / SHARE} is damaged. Run `fedcore data split` again.") from None
    if inputs and metadata["data"] != data_format:
        problem = f"holds {metadata['data']} data, and the job is for {data_format}"
        raise BadData(
            f"{folder} {problem}. Use the job.toml that was written with it.", f"its folder {problem}"
        )
    table = read_table(folder / ROWS, reading)
    if inputs and len(table) != len(inputs.arrays.get("node_counts", inputs.values)):
        raise BadData(f"{folder / ROWS} no longer has a row for each input. Run `fedcore data split` again.")
    return Samples(table, inputs)
