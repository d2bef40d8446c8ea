"""Every command, entry point and method, on generated tables that nothing was tuned on.

.venv/bin/python benchmarks/wide.py [commands] [growth] [methods] [pretrained]

`pretrained` downloads ResNet-18 and DistilGPT-2.
"""

import logging
import sys
import time

import numpy as np
import pandas
from harness import FEDCORE, HERE, markdown, simulated, staged

USUAL = {"clients": 10, "rows": 10_000, "columns": 20, "hidden": 64, "rounds": 20}
SLOWEST = 14
TEXTS = HERE.parent / "docs"


def write_table(path, rows, columns):
    random = np.random.default_rng(1)
    values = random.normal(size=(rows, columns)).round(3)
    frame = pandas.DataFrame(values).add_prefix("x").assign(ward=random.choice(list("abcde"), rows))
    label = np.digitize(values[:, 0] + values[:, 1] * values[:, 2], [-0.7, 0.7])
    frame.assign(label=np.array(["low", "middle", "high"])[label]).to_csv(path, index=False)
    return path


def timed(stage, *command):
    began = time.monotonic()
    peak = stage.finish(stage.start(*command))
    return time.monotonic() - began, peak


def commands():
    yield ["Seconds, with start-up", "10,000 rows, 20 rounds", "100,000 rows, 200 rounds"]
    job = "--data table.csv --target label --clients 4 --rounds {}"
    lines = [
        *("--help", "serve --help", "methods", "certs init", "certs issue --id north"),
        "data split --data table.csv --target label --clients 4 --out shares",
        f"simulate {job} --keep-updates --out run",
        f"bench {job} --speeds equal:seconds=1e-9",
        *("predict run table.csv", "explain run table.csv --row 1", "report run", "audit run"),
    ]
    programs = {
        "import fedcore": "",
        "fedcore.simulate": "(data='table.csv', target='label', clients=4, rounds={})",
        "fedcore.load": "('run').predict('table.csv')",
    }
    columns = []
    for times in (1, 10):
        with staged() as stage:
            write_table(stage.folder / "table.csv", times * USUAL["rows"], USUAL["columns"])
            rounds = times * USUAL["rounds"]
            runs = [[*FEDCORE, *line.format(rounds).split()] for line in lines]
            runs += [
                [sys.executable, "-c", f"import fedcore; {n}{a.format(rounds)}"] for n, a in programs.items()
            ]
            columns.append([f"{timed(stage, *run)[0]:.2f}" for run in runs])
    names = [line.partition(" --" if "help" not in line else "\n")[0].partition(" run")[0] for line in lines]
    yield from ([f"`{name}`", *row] for name, *row in zip([*names, *programs], *columns, strict=True))


def growth():
    yield ["Ten times the", "`simulate`, s", "Peak MiB", "`bench`, s", "Peak MiB of the server"]
    for name in [None, *USUAL]:
        size, row = USUAL | ({name: 10 * USUAL[name]} if name else {}), []
        with staged() as stage:
            write_table(stage.folder / "table.csv", size["rows"], size["columns"])
            job = f"--data table.csv --target label --partition iid --model mlp:hidden={size['hidden']}"
            job += f" --clients {size['clients']} --rounds {size['rounds']} --speeds equal:seconds=1e-9"
            for command in ("simulate", "bench"):
                seconds, peak = timed(stage, *FEDCORE, command, *job.split())
                row += [f"{seconds:.1f}", f"{peak:,.0f}"]
        yield [{None: "(the usual size)", "hidden": "parameters"}.get(name, name), *row]


def methods():
    """Seconds inside one process, with no report and no baseline."""
    from fedcore.presets import METHODS

    logging.disable(logging.WARNING)
    yield ["Method", "Usual, s", "Against `fedavg`", "Ten times the clients and rows, s", "Against `fedavg`"]
    found = {name: [] for name in METHODS}
    for times in (1, 10):
        with staged() as stage:
            job = {
                "data": write_table(stage.folder / "table.csv", times * USUAL["rows"], USUAL["columns"]),
                "target": "label",
                "rounds": 5,
                "baseline": False,
                "explain": False,
                "workers": 1,
            }
            public = write_table(stage.folder / "public.csv", 1000, USUAL["columns"])
            simulated(**job)  # which imports everything
            for name, preset in METHODS.items():
                own = {"parties": 3} if "vertical" in preset else {"clients": 10 * times, "partition": "iid"}
                own |= {"public": public} if name in ("fedmd", "feddf", "clusterfl") else {}
                began = time.monotonic()
                simulated(method=name, **job, **own)
                found[name].append(time.monotonic() - began)
    ranked = sorted(found.items(), key=lambda item: -item[1][1])
    shown = [(f"`{name}`", seconds) for name, seconds in ranked[:SLOWEST]]
    shown += [
        (f"The median of the other {len(ranked) - SLOWEST}", np.median([s for _, s in ranked[SLOWEST:]], 0))
    ]
    for name, seconds in [*shown, ("`fedavg`", found["fedavg"])]:
        pairs = zip(seconds, found["fedavg"], strict=True)
        yield [name, *(cell for own, plain in pairs for cell in (f"{own:.2f}", f"{own / plain:.1f}x"))]


def pretrained():
    yield ["Example", "Round, s", "MB up in all", "MB down", "What it prints"]
    examples = {"resnet.py": ["1", "2"], "lora.py": [f"1 {TEXTS}/tables.md", f"2 {TEXTS}/runs.md"]}
    for example, sites in examples.items():
        with staged() as stage, (stage.folder / "printed").open("w+") as printed:
            server = stage.serve("--model=external", "--rounds=5")
            words = [sys.executable, HERE.parent / "examples" / example, f"--server=127.0.0.1:{stage.port}"]
            for process in [*(stage.start(*words, *site.split(), stdout=printed) for site in sites), server]:
                stage.finish(process)
            summary, _ = stage.summary(), printed.seek(0)
            traffic = f"{summary['bytes_up'] / 1e6:.0f}", f"{summary['bytes_down'] / 1e6:.0f}"
            yield [f"`{example}`", f"{summary['round_seconds']:.2f}", *traffic, printed.readline().strip()]


if __name__ == "__main__":
    for table in (commands, growth, methods, pretrained):
        if table.__name__ in sys.argv or not sys.argv[1:]:
            markdown(table())
