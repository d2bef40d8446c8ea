"""The virtual clock: the same job as over sockets, repeatably, with devices and attackers."""

import json
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from federation import until
from hospitals import patients
from safetensors.torch import load_file
from scipy import stats

import fedcore
from fedcore.attacks import ATTACKS
from fedcore.errors import FedcoreError, Refused
from fedcore.sim import backlog

# A model that cannot be stacked, and that draws random numbers as it trains.
OWN = "from torch import nn\ndef net(i, o): return nn.Sequential(nn.Dropout(0.2), nn.Linear(i, o))\n"


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch, simulate):
    monkeypatch.setattr(fedcore, "simulate", simulate)
    (tmp_path / "own.py").write_text(OWN)


def files_of(summary):
    return summary["model_sha256"], Path(summary["folder"], "events.jsonl").read_bytes()


def model_of(summary):
    return load_file(Path(summary["folder"], "model.safetensors"))


@pytest.mark.parametrize(
    "options",
    [
        {"clients": 6, "per_round": 3, "local": "prox:mu=0.1", "attack": "backdoor"},
        {"clients": 4, "model": "own.py:net", "aggregator": "median", "attack": "gaussian", "dropout": 0.1},
        {"data": "f.csv", "target": "diagnosis", "site_column": "city", "attack": "label-flip:share=0.3"},
    ],
)
def test_a_sync_run_agrees_with_bench(fed, simulate, options):
    patients(300).to_csv("f.csv", index=False)
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in options.items()]
    real = json.loads(fed.command("bench", "--rounds=5", "--no-report", "--json", *flags).ends().output)
    simulated = simulate(rounds=5, **options).summary
    torch.testing.assert_close(model_of(simulated), model_of(real), atol=1e-5, rtol=0)
    for key in ("job", "updates", "accuracy", "confusion", "attackers"):
        assert simulated[key] == real[key]
    for key in ("bytes_up", "bytes_down"):  # but for heartbeats and the handshake
        assert simulated[key] == pytest.approx(real[key], rel=0.02)


@pytest.mark.parametrize("model", ["mlp", "own.py:net"])
def test_a_seed_gives_the_same_events_and_model_with_any_number_of_workers(model, monkeypatch):
    monkeypatch.setattr(backlog, "SECONDS_BEFORE_PROCESSES", 0)
    monkeypatch.setattr(backlog, "MOST_STACKED", 4)
    monkeypatch.setattr(backlog.Processes, "is_ready", True)
    options = {
        "model": model,
        "clients": 20,
        "per_round": 10,
        "rounds": 6,
        "mode": "semi-async",
        "dropout": 0.1,
    }
    options |= {"report": False, "bandwidth": "lognormal", "availability": "exponential:on=1,off=0.2"}
    one, two = (fedcore.simulate(workers=workers, **options).summary for workers in (1, 2))
    assert files_of(one) == files_of(two) != files_of(fedcore.simulate(seed=1, **options).summary)
    assert all(f'"{kind}"'.encode() in files_of(one)[1] for kind in ("left", "overdue"))


@pytest.mark.parametrize(
    "options",
    [
        {"clients": 12, "partition": "unequal:sigma=1.5", "batch_size": 7, "model": "mlp:layers=2,hidden=9"},
        {"mode": "semi-async", "local": "prox:mu=0.5", "penalty": 30, "lr_decay": 0.5},
        {"data": "synthetic", "clients": 8, "mode": "async", "epochs": 1},
        {"data": "f.csv", "target": "age", "clients": 3, "partition": "unequal", "aggregator": "iflf"},
    ],
)
def test_stacked_training_gives_the_results_of_the_plain_loop(options, monkeypatch):
    patients(3000).to_csv("f.csv", index=False)
    monkeypatch.setattr("fedcore.training.stacked.VALUES_AT_ONCE", 20_000)
    stacked = fedcore.simulate(rounds=2, workers=1, **options)
    monkeypatch.setattr("fedcore.client.trainer.dense_layers", lambda *_: None)
    monkeypatch.setattr("fedcore.client.trainer.Stack", None)
    plain = fedcore.simulate(rounds=2, workers=1, **options)
    torch.testing.assert_close(model_of(stacked.summary), model_of(plain.summary), atol=2e-5, rtol=0)
    np.testing.assert_allclose(stacked.rounds, plain.rounds, rtol=1e-4)


def test_time_is_the_download_the_training_and_the_upload():
    Path("t.csv").write_text("Seconds per row;down_mbps;up_mbps\n0,01;8;2\n0,001;;0,1\n")
    result = fedcore.simulate(clients=2, rounds=3, partition="iid", trace="t.csv", epochs=3)
    megabits, seconds = (
        8 * 4 * (64 * 128 + 128 + 128 * 10 + 10) / 1e6,
        result.events("update").groupby("site").seconds,
    )
    expected = [megabits / 8 + 0.01 * 720 * 3 + megabits / 2, 0.001 * 719 * 3 + megabits / 0.1]
    assert seconds.mean().tolist() == pytest.approx(expected, rel=0.005)
    assert result.summary["virtual_seconds"] == pytest.approx(3 * expected[0], rel=0.005)


def test_a_device_trains_only_while_it_is_online_and_is_still_scored():
    Path("t.csv").write_text("seconds_per_row,online\n0.001,\n0.001,0-2.5 6-8.5\n0.001,4-\n")
    result = fedcore.simulate(clients=3, rounds=12, partition="iid", trace="t.csv")
    updates = result.events("update")
    assert not updates[updates.site == "2"].time.between(2.6, 6.9).any()
    assert 4.9 < updates[updates.site == "3"].time.min() < 6
    assert np.sum(result.summary["confusion"]) == 3 * 59
    Path("t.csv").write_text("seconds_per_row,online\n0.001,0-2\n")
    with pytest.raises(FedcoreError, match="ever be online again"):
        fedcore.simulate(trace="t.csv")


def test_dropout_loses_that_share_of_tasks():
    summary = fedcore.simulate(clients=50, rounds=20, dropout=0.3, model="linear").summary
    assert summary["updates"] / 1000 == pytest.approx(0.7, abs=0.05)
    assert summary["rejected"] == 0


def test_a_deadline_and_over_selection_cut_a_round_short():
    options = {"clients": 30, "rounds": 5, "model": "linear", "speeds": "lognormal:median=0.01"}
    waiting, spare = (fedcore.simulate(buffer=buffer, **options).summary for buffer in (None, 10))
    assert spare["updates"] == 50 and spare["virtual_seconds"] < waiting["virtual_seconds"] / 3
    assert fedcore.simulate(deadline=2, quorum=1, **options).rounds.seconds.max() == pytest.approx(2)


@pytest.mark.parametrize(
    "attack", ["sign-flip:scale=5", "gaussian", "ipm:epsilon=9", "alie:z=30", "label-flip:share=0.6"]
)
def test_an_attack_hurts_the_mean(simulate, attack):
    result = simulate(attack=[None, attack], rounds=8, partition="iid", aggregator=["fedavg", "krum:f=2"])
    clean, _, mean, robust = result.runs.accuracy
    assert mean < clean - 0.1
    assert robust > 0.85 or "label" in attack


def test_colluders_send_what_their_definitions_say():
    Path("spy.py").write_text(
        "import torch\ndef rule(x):\n    torch.save(x, 'seen.pt')\n    return x.mean(0)"
    )
    options = {"clients": 25, "rounds": 1, "aggregator": "spy.py:rule", "model": "linear", "speeds": "equal"}
    for attack in ("alie", "ipm", "mimic"):
        result = fedcore.simulate(attack=attack, **options)
        seen, sites = torch.load("seen.pt").double().numpy(), sorted(result.summary["per_client"])
        forged = np.array([(np.abs(seen - row).max(axis=1) < 1e-6).sum() >= 5 for row in seen])
        assert len(result.summary["attackers"]) == 5 and len(sites) == 25
        if attack == "mimic":
            assert forged.sum() == 6
            continue
        mean, deviation = seen[~forged].mean(axis=0), seen[~forged].std(axis=0, ddof=1)
        assert stats.norm.ppf(12 / 20) == pytest.approx(0.253, abs=1e-3)
        expected = {"alie": mean - stats.norm.ppf(12 / 20) * deviation, "ipm": -2 * mean}[attack]
        np.testing.assert_allclose(seen[forged], np.tile(expected, (5, 1)), atol=1e-6)


def test_a_backdoor_succeeds_unseen_and_an_inflated_count_buys_weight():
    table = fedcore.simulate(
        attack=["backdoor:share=0", "backdoor:scale=2"], rounds=15, partition="iid"
    ).table
    assert table.attack_success_rate[0] < 0.2 and table.attack_success_rate[1] > 0.9
    assert table.accuracy[1] > table.accuracy[0] - 0.05
    result = fedcore.simulate(attack="inflate:share=0.1,times=91", rounds=1, partition="iid")
    shares = result.events("update").set_index("site").share
    assert shares[result.summary["attackers"]].item() == pytest.approx(0.91, abs=0.005)
    assert {name for name, attack in ATTACKS.pieces.items() if attack.colludes} == {"alie", "ipm", "mimic"}


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("bench --attack=alie", "only in simulate"),
        ("simulate --attack=sign-flop", "Did you mean 'sign-flip'"),
        ("simulate --dropout=1", "--dropout cannot be"),
        ("simulate --seeds=0", "--seeds cannot be"),
        ("simulate --trace=t.csv", "Did you mean 'up_mbps'"),
        ("simulate --trace=none.csv", "Cannot read none.csv"),
        ("simulate --attack=backdoor:label=10", "class number 10"),
    ],
)
def test_an_experiment_that_cannot_work_is_refused(fed, command, message):
    Path("t.csv").write_text("upmbps\n1\n")
    assert message in fed.command(*command.split()).ends(2).log
    assert not list(fed.folder.glob("runs/*"))


def test_a_grid_shows_means_and_resumes_after_a_kill(fed):
    words = [
        "simulate",
        "--mode=sync",
        "--mode=semi-async",
        "--seeds=3",
        "--goal=0.8",
        "--rounds=15",
        "--workers=1",
    ]
    first = fed.command(*words)
    first.says(r"\[2/6\]")
    first.signal(signal.SIGKILL)
    finished = {path: path.stat().st_mtime_ns for path in fed.folder.glob("runs/*/*/summary.json")}
    output = fed.command(*words).ends().output
    assert 2 <= len(finished) < 6 == len(list(fed.folder.glob("runs/*/*/summary.json")))
    assert all(path.stat().st_mtime_ns == time for path, time in finished.items())
    result = fedcore.simulate(mode=["sync", "semi-async"], seeds=3, goal=0.8, rounds=15, workers=2)
    for mode, runs in result.runs.groupby("mode"):
        assert re.search(
            rf"^{mode} +{runs.accuracy.mean():.3f} ± {runs.accuracy.std():.3f} .* kB|MB ±", output, re.M
        )
        row = result.table.set_index("mode").loc[mode]
        assert (row.time_to_goal, row.bytes_to_goal_std) == pytest.approx(
            (runs.time_to_goal.mean(), runs.bytes_to_goal.std())
        )
    resumed = [json.loads(path.read_text()) for path in fed.folder.glob("runs/*/*/summary.json")]
    assert len(resumed) == 12 and len(set(map(files_of, resumed))) == 6
    assert len(result.rounds) == 6 * 15 and len(result.per_client) == 60


def test_the_job_file_of_a_simulation_deploys(fed):
    summary = fedcore.simulate(clients=2, rounds=2, bandwidth="lognormal", attack="sign-flip:share=1").summary
    honest = fedcore.simulate(Path(summary["folder"], "job.toml"), attack=None).summary
    server = fed.serve(Path(summary["folder"], "job.toml"))
    for process in (fed.join(1), fed.join(2), server):
        process.ends()
    assert "attack" in server.log
    torch.testing.assert_close(fed.model, model_of(honest), atol=1e-5, rtol=0)


def test_it_runs_inside_an_event_loop_and_leaves_torch_as_it_was():
    import asyncio

    async def cell():
        return fedcore.simulate(rounds=1, method="local", clients=2)

    state, threads = torch.get_rng_state(), torch.get_num_threads()
    result = asyncio.run(cell())
    assert torch.equal(state, torch.get_rng_state()) and threads == torch.get_num_threads()
    assert "<table" in result._repr_html_()
    assert fedcore.load(Path(result.summary["folder"], "site-2")).preparation.outputs == 10
    with pytest.raises(Refused, match="Did you mean 'per_round'"):
        fedcore.simulate(per_rond=3)


def test_only_the_clients_in_flight_are_in_memory(monkeypatch):
    monkeypatch.setattr("fedcore.sim.hosts.CACHE_BYTES", 10**6)
    alive, enrol = set(), fedcore.client.worker.Worker.enrol

    def watched(*arguments, **keywords):
        import weakref

        member = enrol(*arguments, **keywords)
        alive.add(member.name)
        weakref.finalize(member.train, alive.discard, member.name)
        assert len(alive) < 200
        return member

    monkeypatch.setattr("fedcore.client.worker.Worker.enrol", watched)
    summary = fedcore.simulate(
        data="synthetic", clients=1000, per_round=20, rounds=15, epochs=1, batch_size=64, workers=1
    ).summary
    assert len(summary["per_client"]) == 1000


@pytest.fixture
def cluster(tmp_path):
    """A real scheduler and two workers, on loopback only."""
    started = []

    def start(*words):
        started.append(
            subprocess.Popen(
                [
                    sys.executable,
                    "-m",
                    "dask",
                    *words,
                    "--host=127.0.0.1",
                    "--no-dashboard",
                    "--dashboard-address=127.0.0.1:0",
                ],
                stderr=subprocess.DEVNULL,
            )
        )
        return started[-1]

    try:
        start("scheduler", "--port=0", "--scheduler-file=scheduler.json")
        until(lambda: Path("scheduler.json").exists() and Path("scheduler.json").read_text().endswith("}"))
        address = json.loads(Path("scheduler.json").read_text())["address"]
        yield (
            address,
            lambda: start("worker", address, "--nthreads=1", "--no-nanny", f"--local-directory={tmp_path}"),
        )
    finally:
        for process in started:
            process.kill()
            process.wait()


def test_a_cluster_gives_the_local_result_though_its_worker_is_killed(fed, cluster):
    address, start_worker = cluster
    worker = start_worker()
    words = ["--rounds=25", "--mode=semi-async", "--model=own.py:net", "--clients=6", "--json"]
    run = fed.command("simulate", *words, "--cluster", address, "--out=run")
    until((fed.run / "events.jsonl").exists)
    fed.reaches_round(3)
    worker.kill()
    assert run.running
    start_worker()  # it gets the data from the scheduler
    grid = {"rounds": 25, "mode": "semi-async", "model": "own.py:net", "clients": 6, "seeds": 2}
    local = fedcore.simulate(workers=1, **grid).summaries
    assert files_of(json.loads(run.ends().output)) == files_of(local[0])
    assert list(map(files_of, fedcore.simulate(cluster=address, **grid).summaries)) == list(
        map(files_of, local)
    )


def test_the_goal_is_timed_though_the_slowest_never_count():
    result = fedcore.simulate(model="linear", buffer=8, rounds=12, goal=0.8)
    assert result.summary["time_to_goal"] == pytest.approx(
        result.rounds.query("accuracy >= 0.8").time.min(), abs=1e-5
    )


def test_a_run_that_breaks_down_is_a_result_in_a_comparison():
    runs = fedcore.simulate(
        attack=["ipm:epsilon=100", "none"], rounds=20, lr=np.float64(0.25), workers=1
    ).runs
    assert runs.stopped.notna().tolist() == [True, False]
    assert runs.accuracy[0] < 0.3 < 0.9 < runs.accuracy[1]


def test_extreme_devices_are_waited_for_passed_over_or_refused():
    options = {"model": "linear", "partition": "iid", "rounds": 2}
    Path("t.csv").write_text("seconds_per_row\n20\n" + "0.01\n" * 9)
    assert fedcore.simulate(trace="t.csv", **options).summary["virtual_seconds"] == pytest.approx(
        2 * 20 * 144 * 2
    )
    Path("t.csv").write_text("id,online\n1,0-\n2,1000-\n")
    assert fedcore.simulate(trace="t.csv", per_round=4, **options).summary["updates"] == 8
    with pytest.raises(FedcoreError, match="lost to devices going offline"):
        fedcore.simulate(availability="exponential:on=1,off=1", speeds="equal:seconds=0.1", **options)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
@pytest.mark.parametrize("model", ["mlp", "cnn"])
def test_cuda_gives_the_result_of_the_cpu(model):
    result = fedcore.simulate(
        model=model, device=["cpu", "cuda"], rounds=2, lr=0.05, local="prox", attack="backdoor"
    )
    torch.testing.assert_close(*map(model_of, result.summaries), atol=2e-2, rtol=0)


def test_a_comparison_of_tasks_reads_the_target_for_each():
    frame = patients(300).assign(grade=lambda f: np.where(f.age > 60, "<1", np.where(f.age > 45, "2", "3")))
    frame.to_csv("f.csv", index=False)
    options = {"data": "f.csv", "target": "grade", "rounds": 1}
    with pytest.raises(Refused, match="grade"):
        fedcore.simulate(task=["classification", "regression"], workers=1, **options)
    assert fedcore.simulate(task="classification", **options).summary["classes"] == ["2", "3", "<1"]
