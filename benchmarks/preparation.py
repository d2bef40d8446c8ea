"""Preparing a file of CICIDS2017's full size, from the command's start to the first round.

    .venv/bin/python benchmarks/preparation.py [--rows 2800000]

The file is generated: 79 columns of flags, counts and heavy-tailed rates, with Infinity, NaN, repeated
rows and a Windows dash in a label. One site reads all of it, over TLS. Then `simulate` divides it in ten.
"""

import argparse
import time

import numpy as np
import pyarrow as pa
from harness import FEDCORE, markdown, staged
from pyarrow import csv

BLOCK = 200_000


def write_flows(path, rows):
    random = np.random.default_rng(0)
    with path.open("wb") as file:
        for start in range(0, rows, BLOCK):
            count = min(BLOCK, rows - start)
            attack = random.random(count) < 0.2
            columns = {}
            for number in range(78):
                values = random.lognormal(3 + attack * (number % 3), 2.5, count) * (
                    random.random(count) < 0.6
                )
                columns[f" Flow {number}"] = [values.round(3), values.round(), (values > 50) * 1][number % 3]
            columns[" Flow 0"][:9], columns[" Flow 3"][:9] = np.inf, np.nan
            columns[" Label"] = np.where(attack, "Web Attack @ XSS", "BENIGN")
            repeated, text = (
                pa.table(columns).take(np.arange(count) % (count - count // 10)),
                pa.BufferOutputStream(),
            )
            csv.write_csv(repeated, text, csv.WriteOptions(include_header=not start, quoting_style="none"))
            file.write(text.getvalue().to_pybytes().replace(b"@", b"\x96").replace(b"inf", b"Infinity"))


def seconds_until_training(stage, began):
    while not ((stage.folder / "run/events.jsonl").exists() and stage.events("started")):
        assert all(process.poll() is None for process in stage.processes), stage.log_tail()
        time.sleep(0.05)
    return time.monotonic() - began


def rows(count):
    yield ["Command", "Seconds", "Peak MiB"]
    with staged() as files:
        write_flows(path := files.folder / "flows.csv", count)
        with staged() as stage:
            began, server = time.monotonic(), stage.serve("--data=cicids", "--clients=1", "--rounds=1")
            site = stage.start(
                *FEDCORE, "join", "--id=1", f"--server=127.0.0.1:{stage.port}", f"--data={path}"
            )
            yield ["`join`", f"{seconds_until_training(stage, began):.0f}", f"{stage.finish(site):,.0f}"]
            stage.finish(server)
        with staged() as stage:
            began = time.monotonic()
            run = stage.start(*FEDCORE, "simulate", f"--data=cicids:{path}", "--rounds=1", "--out=run")
            yield ["`simulate`", f"{seconds_until_training(stage, began):.0f}", f"{stage.finish(run):,.0f}"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rows", type=int, default=2_800_000)
    markdown(rows(parser.parse_args().rows))
