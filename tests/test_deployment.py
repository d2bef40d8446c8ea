"""The commands of docs/deployment.md, as written."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from uuid import uuid4

import pytest
from federation import WAIT, until

GUIDE = (Path(__file__).resolve().parents[1] / "docs/deployment.md").read_text()
SERVER = "10.77.0.1"  # exists only inside the namespaces made below


@pytest.fixture
def machines():
    """Three network namespaces: each site has a link to the server, and to nothing else."""
    names = {machine: f"fedcore-{uuid4().hex[:8]}" for machine in ("server", "north", "south")}
    if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", names["server"]]).returncode:
        pytest.skip("cannot make network namespaces here")

    def ip(machine, words):
        subprocess.run(["ip", "-n", names[machine], *words.split()], check=True)

    try:
        ip("server", "link add hub type bridge")
        ip("server", f"address add {SERVER}/24 dev hub")
        ip("server", "link set hub up")
        for number, site in enumerate(["north", "south"], start=2):
            subprocess.run(["ip", "netns", "add", names[site]], check=True)
            ip("server", f"link add {site} type veth peer name eth0 netns {names[site]}")
            ip("server", f"link set {site} master hub up")
            ip(site, f"address add 10.77.0.{number}/24 dev eth0")
            ip(site, "link set eth0 up")
        yield names
    finally:
        for name in names.values():
            subprocess.run(["ip", "netns", "delete", name])


def test_the_guide_across_network_namespaces(machines, tmp_path):
    running = []
    for machine in machines:
        (tmp_path / machine).mkdir()
    try:
        for machine, line in re.findall(
            r"^(\w+)\$ (.*)", GUIDE.replace("fl.example.org", SERVER), re.MULTILINE
        ):
            program, *words = shlex.split(line)
            if program == "scp":
                shutil.copy(tmp_path / machine / words[0], tmp_path.joinpath(*words[1].split(":")))
                continue
            inside = ["ip", "netns", "exec", machines[machine], sys.executable, "-m", program, *words]
            running.append(subprocess.Popen(inside, cwd=tmp_path / machine))
            if words[0] == "serve":
                events = tmp_path / "server/study/events.jsonl"
                until(lambda events=events: events.exists() and events.stat().st_size)
            elif words[0] == "certs" or "--check" in words:
                assert running[-1].wait(WAIT) == 0, line
        assert [process.wait(WAIT) for process in running] == [0] * 8
    finally:
        for process in running:
            process.kill()
    summary = json.loads((tmp_path / "server/study/summary.json").read_text())
    assert list(summary["per_client"]) == ["north", "south"]
    assert summary["accuracy"] > 0.9
    assert len(list(tmp_path.glob("*/runs/site-*/model.safetensors"))) == 2
    assert [path.parts[-3] for path in tmp_path.glob("*/certs/*.key") if "south" in path.name] == ["south"]


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_the_openssl_recipe(fed):
    fed.certs.mkdir()
    recipe = re.search(r"```sh\n(new=.*?)```", GUIDE, re.DOTALL)[1]
    subprocess.run(["sh", "-ec", recipe], cwd=fed.certs, check=True, capture_output=True)
    server = fed.serve("--clients=1", "--rounds=1", "--allow=north")
    fed.join("north", "--server-name=fl.example.org").ends()
    server.ends()
    assert fed.summary["updates"] == 1
