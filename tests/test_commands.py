"""The commands as a newcomer meets them."""

import hashlib
import json
import os
import pty
import re
import shlex
import socket
import subprocess
import sys
import tomllib
from contextlib import suppress
from pathlib import Path

import forked
import pytest
import torch
from hospitals import population_of
from safetensors.torch import load_file
from sklearn import metrics

from fedcore import extras
from fedcore.completion import make_job
from fedcore.errors import Refused
from fedcore.job import Job
from fedcore.models.dense import mlp
from fedcore.settings import read_job_file

ROOT = Path(__file__).resolve().parents[1]
MODES = ["sync", "semi-async", "async"]


def summaries(process):
    return [json.loads(line) for line in process.ends(seconds=170).output.splitlines()]


def test_bench_compares_the_three_modes_and_each_learns(fed):
    bench = fed.command(
        "bench",
        *(f"--mode={mode}" for mode in MODES),
        "--goal=0.9",
        "--no-report",
        "--json",
        as_users_do=True,
    )
    results = summaries(bench)
    assert [result["job"]["mode"] for result in results] == MODES
    for result in results:
        assert result["accuracy"] >= 0.93
        assert result["updates"] == result["rounds"] * 10
        assert 0 < result["time_to_goal"] < result["seconds"]
        assert re.search(rf"^{result['job']['mode']} +{result['accuracy']:.3f}", bench.log, re.MULTILINE)
    counts = [site["updates"] for site in results[2]["per_client"].values()]
    assert max(counts) > 1.5 * min(counts), "the sites should be of unequal speed"
    assert "\x1b" not in bench.log


def test_the_summary_describes_the_saved_model_and_the_job_file_repeats_it(fed):
    (summary,) = summaries(fed.command("bench", "--rounds=3", "--clients=4", "--json", "--out=run"))
    assert summary == fed.summary
    model = mlp(64, 10, (64,))
    model.load_state_dict(fed.model, strict=True)
    holdings = map(population_of("digits", clients=4).holding, range(4))
    tests = [holding.samples.take(holding.test) for holding in holdings]
    labels = [torch.tensor(test.table["label"].values).long() for test in tests]
    guesses = [model(torch.tensor(test.inputs.values)).argmax(dim=1) for test in tests]
    accuracies = list(map(metrics.accuracy_score, labels, guesses))
    assert [site["accuracy"] for site in summary["per_client"].values()] == pytest.approx(accuracies)
    assert summary["accuracy_variance"] == pytest.approx(
        torch.tensor(accuracies).var(correction=0).item(), rel=1e-4
    )
    assert summary["f1"] == pytest.approx(
        metrics.f1_score(torch.cat(labels), torch.cat(guesses), average="macro")
    )
    tensors = b"".join(tensor.numpy().tobytes() for _, tensor in sorted(fed.model.items()))
    assert summary["model_sha256"] == hashlib.sha256(tensors).hexdigest()
    assert summary["bytes_up"] > 12 * len(tensors) < summary["bytes_down"]

    again, other = summaries(
        fed.command("bench", "run/job.toml", "--workers=1", "--seed=0", "--seed=1", "--json")
    )
    assert again["model_sha256"] == summary["model_sha256"] != other["model_sha256"]


def test_bare_serve_and_two_joins_in_any_order(fed):
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind(("127.0.0.1", 8443))
        except OSError:
            pytest.skip("something else uses the default port")
    early = fed.command("join", "--id", "2")
    early.says("nothing listens there yet")
    server = fed.command("serve")
    late = fed.command(*server.says(r"fedcore (join --id 1)\n")[1].split())
    for process in (server, early, late):
        process.ends()
    (summary,) = (json.loads(path.read_text()) for path in fed.folder.glob("runs/*/summary.json"))
    assert summary["accuracy"] > 0.93
    ours, *theirs = (load_file(path) for path in sorted(fed.folder.glob("runs/*/model.safetensors")))
    assert len(theirs) == 2
    torch.testing.assert_close(theirs, [ours, ours], atol=0, rtol=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--aggregator=kurm", "Did you mean 'krum'"),
        ("--aggregator=krum:g=1", "no parameter 'g'. Choose from: f"),
        ("--aggregator=krum:f=-1", "greater than or equal to 0"),
        ("--aggregator=krum:2", "as key=value"),
        ("--aggregator=none.py:rule", "no file none.py"),
        ("--aggregator=own.py:rul", "Did you mean 'rule'"),
        ("--aggregator=own.py:weighted", "needs a value for 'weights'"),
        ("--aggregator=own.py", "own.py:NAME"),
        ("--aggregator=broken.py:rule", "SyntaxError"),
        ("--model=own.py:narrow", r"must map \[batch, 64\] inputs to \[batch, 10\]"),
        ("--model=own.py:rule", "must take no arguments"),
        ("--model=external", "Use serve"),
        ("--mode=semiasync", "Did you mean 'semi-async'"),
        ("--method=fedbuf", "Did you mean 'fedbuff'"),
        ("--lr=nan", "--lr cannot be 'nan'"),
        ("--rounds=0", "--rounds cannot be '0'"),
        ("--clients=5000", "too few for --clients"),
        ("--device=cuda:63", "--device cpu"),
        ("--init=own.py", "not a safetensors file"),
        ("--mode=semi-async --buffer=11", "can never fill"),
        ("--quorum=4 --per-round=3", "can never be met"),
        ("--out=own.py", "Cannot use own.py"),
        ("missing.toml", "Cannot read the job file"),
    ],
)
def test_a_job_that_cannot_work_is_refused_with_the_cause(fed, options, message):
    (fed.folder / "own.py").write_text(
        "import torch\ndef rule(x): pass\ndef weighted(x, weights): pass\n"
        "def narrow(): return torch.nn.Linear(3, 3)"
    )
    (fed.folder / "broken.py").write_text("def rule(")
    assert re.search(message, fed.command("bench", *options.split()).ends(2).log)
    assert not list(fed.folder.glob("runs/*"))


@pytest.mark.parametrize(
    "options",
    [
        "--mode async --aggregator krum:f=2 --clients 3",
        "--mode async --aggregator iflf --clients 3",
        "--method fedasync --aggregator median --clients 3",
        "--mode sync --mode async --aggregator median --clients 3",
        "--aggregator trimmed-mean:f=2 --clients 6 --per-round 2",
        "--mode semi-async --clients 3 --buffer 9",
    ],
)
def test_the_command_that_a_refusal_offers_works(fed, options):
    refusal = fed.command("bench", "--rounds", "1", "--no-report", *options.split()).ends(2)
    offered = refusal.says(r"This would work:\n +fedcore (.*)")[1]
    assert ("--mode semi-async" in offered) == ("async" in options)
    fed.command(*shlex.split(offered)).ends()


def test_a_job_file_as_people_save_it(tmp_path):
    path = tmp_path / "job.toml"
    path.write_bytes(b'\xef\xbb\xbf# ours\r\n\r\nPer-Round = "3"\r\nclients = 4\r\nlr = 1\r\nmode = "SYNC "')
    assert make_job(read_job_file(path)) == make_job({"clients": 4, "per_round": 3, "lr": 1.0})
    for text, message in [
        ("round = 3", "Did you mean 'rounds'"),
        ("mode = async", "not valid TOML"),
        ("rounds = true", "not true or false"),
        ("format = 2", "Upgrade"),
        ("", "sets nothing"),
        ("per_round = 1\nper-round = 2", "two spellings"),
    ]:
        path.write_text(text)
        with pytest.raises(Refused, match=message):
            make_job(read_job_file(path))


def test_a_users_own_files_in_out_are_left_alone(fed):
    (fed.folder / "job.toml").write_text("rounds = 1  # mine")
    assert "already has a job.toml" in fed.command("bench", "job.toml", "--out=.").ends(2).log
    assert (fed.folder / "job.toml").read_text() == "rounds = 1  # mine"


def test_a_port_in_use_is_explained(fed):
    fed.serve()
    assert "Choose another --port" in fed.command("serve", "--port", fed.port).ends(2).log


def on_a_terminal(path, *words):
    os.dup2(os.open(path, os.O_WRONLY), 2)
    os.environ.update(TERM="xterm", COLUMNS="100")
    forked.command(*words)


def test_a_terminal_gets_the_live_view(fed):
    screen, terminal = pty.openpty()
    bench = fed.fork(on_a_terminal, os.ttyname(terminal), "bench", "--clients=3", "--rounds=3")
    shown = b""
    with suppress(OSError):
        while b"Finished" not in shown:
            shown += os.read(screen, 1 << 16)
    bench.ends()
    os.close(screen)
    os.close(terminal)
    text = re.sub(r"\x1b\[[\d;?]*\w", "", shown.decode())
    for expected in (r"3 +online +\d+ +3 ", "round 3/3", "3 of 3 sites", r"accuracy 0\.\d+", r"up [\d.]+ kB"):
        assert re.search(expected, text), text


def test_help_does_not_import_torch():
    code = "import sys, fedcore.cli as c\nfor name in c.COMMANDS: c.fedcore.get_command(None, name)\n"
    subprocess.run([sys.executable, "-c", code + "assert 'torch' not in sys.modules"], check=True)


def test_a_server_does_not_import_what_only_sites_need():
    code = "import sys, fedcore.launch.server; assert not {'pandas', 'scipy', 'sklearn'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_every_piece_and_option_is_documented(fed):
    manual = "".join(page.read_text() for page in ROOT.glob("docs/*.md"))
    pieces = re.findall(r"^  ([\w-]+)", fed.command("methods").ends().output, re.MULTILINE)
    assert {"fedavg", "krum", "hinge", "fedbuff"} <= set(pieces)
    options = ["--" + name.replace("_", "-") for name in Job.model_fields]
    assert [name for name in pieces + options if not re.search(rf"[` ]{name}[`: ]", manual)] == []


def test_the_example_model_and_job(fed):
    (fed.folder / "examples").symlink_to(ROOT / "examples")
    assert "norm_net" in tomllib.loads((ROOT / "examples/job.toml").read_text())["model"]
    (summary,) = summaries(fed.command("bench", "examples/job.toml", "--json"))
    assert summary["accuracy"] > 0.9


def test_a_missing_extra_gives_the_command_that_installs_it(monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda _: None)
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    for extra in extras.MODULES:
        with pytest.raises(Refused) as caught:
            extras.require(extra)
        command = shlex.split(str(caught.value).partition("Run: ")[2])
        assert command == [sys.executable, "-m", "pip", "install", *declared[extra]]
