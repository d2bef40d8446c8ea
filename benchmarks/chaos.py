"""Seeded faults against real processes: kills, and connections cut, stalled and delayed.

    .venv/bin/python benchmarks/chaos.py [--faults 200] [--seed 0]

Each site adds 1 to a weight of its own and the server sums, so the model is a count of every site's updates.
It must agree with the summary, with the event log, and at every task with the count in the site's own state.
Then a sync run on digits, with its server killed again and again, must equal the unbroken run bit for bit.
"""

import argparse
import random
import time
from collections import Counter

import torch
from forked import command, fork
from harness import HERE, staged
from proxy import Proxy
from safetensors.torch import load_file

import fedcore
from fedcore.aggregation import Aggregate, Aggregator

SITES = 4
PADDING = 300_000  # so that faults also land inside transfers and checkpoint writes
ROUNDS_PER_FAULT = 4
CALM_ROUNDS = 20
FAULTS = ("kill server", "kill site", "cut", "stall", "delay")
MODES = ("sync", "semi-async", "async")
TIMEOUT = 120


class Sum(Aggregator):
    def reset(self):
        self._total = 0

    __init__ = reset

    def add(self, update):
        self._total, self._last = self._total + update.delta, update

    def result(self):
        return Aggregate(self._total, self._last.statistics, self._last.counters)


def counting_site(site, port, calm_from):
    model = torch.nn.ParameterDict({"counts": torch.zeros(SITES), "padding": torch.zeros(PADDING)})
    counts = model["counts"].detach()
    with fedcore.join(model, id=site + 1, examples=1, server=f"127.0.0.1:{port}") as rounds:
        for task in rounds:
            mine = task.state.get("count", 0)
            assert counts[site] == mine, f"the model counts {counts[site]}, and the site {mine}"
            counts[site] += 1
            task.state["count"] = mine + 1
            # A slow ending gives every site time to come back for the final model.
            time.sleep(0.01 * (1 + site) if task.round < calm_from else 0.2)
    torch.save(counts, f"final-{site}.pt")


class Victim:
    """A process that is killed and started again."""

    def __init__(self, stage, function, *arguments):
        self._start = lambda: fork(function, *arguments, folder=stage.folder, log=stage.log)
        self._stage = stage
        self.process = self._start()
        stage.forks.append(self)

    def kill(self):
        self.process.kill()
        self.process.join()

    def restart(self, pause):
        self.check()
        if self.process.is_alive():
            self.kill()
            time.sleep(pause)
            self.process = self._start()

    def check(self):
        if self.process.exitcode:
            raise RuntimeError(f"A process ended with {self.process.exitcode}:\n{self._stage.log_tail()}")

    def finish(self):
        self.process.join(TIMEOUT)
        self.check()
        if self.process.is_alive():
            raise RuntimeError(f"A process never finished:\n{self._stage.log_tail()}")


def await_round(stage, number, victims):
    deadline = time.monotonic() + TIMEOUT
    while len(stage.events("round")) < number:
        for victim in victims:
            victim.check()
        if time.monotonic() > deadline:
            raise RuntimeError(f"The run stalled before round {number}:\n{stage.log_tail()}")
        time.sleep(0.005)


def endure(mode, faults, seed):
    """One run with this many faults. Returns how many there were of each kind."""
    chance, done = random.Random(f"{mode}{seed}"), Counter()
    rounds = faults * ROUNDS_PER_FAULT + CALM_ROUNDS
    with staged() as stage:
        job = [f"--mode={mode}", f"--clients={SITES}", f"--rounds={rounds}", "--model=external"]
        job += [f"--aggregator={HERE / 'chaos.py'}:Sum", "--server-step=sgd", "--staleness=constant"]
        job += ["--idle-timeout=2", "--patience=6", f"--port={stage.port}", "--out=run"]
        server = Victim(stage, command, "serve", *job)
        proxies = [Proxy(stage.port) for _ in range(SITES)]
        sites = [
            Victim(stage, counting_site, site, proxy.port, rounds - CALM_ROUNDS)
            for site, proxy in enumerate(proxies)
        ]
        for number in range(faults):
            await_round(stage, 1 + number * ROUNDS_PER_FAULT, [server, *sites])
            time.sleep(chance.uniform(0, 0.05))
            fault, site = chance.choice(FAULTS), chance.randrange(SITES)
            done[fault] += 1
            match fault:
                case "kill server":
                    server.restart(pause=chance.uniform(0, 0.2))
                case "kill site":
                    sites[site].restart(pause=chance.uniform(0, 0.1))
                case "cut":
                    proxies[site].cut_after_bytes_up = proxies[site].bytes_up + chance.randrange(8 * PADDING)
                case "stall":
                    proxies[site].stall(chance.uniform(0.1, 3))  # sometimes longer than the idle limit
                case "delay":
                    proxies[site].delay(chance.uniform(0.1, 1))
        assert not (stage.folder / "run/summary.json").exists(), "the run ended before its last fault"
        for proxy in proxies:
            proxy.stall(0)
        for victim in (server, *sites):
            victim.finish()
        for proxy in proxies:
            proxy.close()
        check_counts(stage, mode, rounds)
    return done


def check_counts(stage, mode, rounds):
    summary, updates = stage.summary(), stage.events("update")
    in_model = load_file(stage.folder / "run/model.safetensors")["counts"].tolist()
    ids = [str(site + 1) for site in range(SITES)]
    assert in_model == [summary["per_client"][site]["updates"] for site in ids]
    assert in_model == [sum(update["site"] == site for update in updates) for site in ids]
    assert len({update["task"] for update in updates}) == len(updates) == summary["updates"]
    assert [event["round"] for event in stage.events("round")] == list(range(1, rounds + 1))
    assert mode == "sync" or summary["updates"] == rounds * SITES
    assert summary["rejected"] == 0
    for site in range(SITES):
        assert torch.load(stage.folder / f"final-{site}.pt").tolist() == in_model


def digits_hash(kills, rounds, seed):
    """The model of a sync run with partial participation and a server optimiser."""
    chance = random.Random(seed)
    with staged() as stage:
        job = ["--clients=5", "--per-round=3", f"--rounds={rounds}", "--server-step=adam", "--out=run"]
        server = Victim(stage, command, "serve", *job, f"--port={stage.port}")
        address = f"--server=127.0.0.1:{stage.port}"
        sites = [Victim(stage, command, "join", f"--id={site}", address) for site in range(1, 6)]
        for number in sorted(chance.sample(range(1, rounds - 8), kills)):
            await_round(stage, number, [server, *sites])
            time.sleep(chance.uniform(0, 0.03))
            server.restart(pause=0)
        for victim in (server, *sites):
            victim.finish()
        assert stage.log.read_text().count("Resuming after") >= min(kills, 1)
        return stage.summary()["model_sha256"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    for index, mode in enumerate(MODES):
        began = time.monotonic()
        done = endure(mode, len(range(index, options.faults, len(MODES))), options.seed)
        counts = ", ".join(f"{done[fault]} {fault}" for fault in FAULTS)
        print(
            f"{mode}: finished in {time.monotonic() - began:.0f} s, each update once ({counts})", flush=True
        )
    assert digits_hash(20, 100, options.seed) == digits_hash(0, 100, options.seed)
    print("sync on digits: after 20 server kills, the model equals the unbroken run's")


if __name__ == "__main__":
    main()
