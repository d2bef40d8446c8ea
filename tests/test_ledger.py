"""The ledger: what an audit accepts, and every way of cheating that it must catch."""

import json
import shutil
import signal

import forked
import pytest
import torch
from federation import WAIT, Federation, adding
from safetensors.torch import load_file, save_file

from fedcore.auditing.history import Tampered
from fedcore.auditing.verdict import audit
from fedcore.errors import FedcoreError
from fedcore.identity import authority
from fedcore.identity.certificates import make_leaf, new_key, read_key
from fedcore.identity.credentials import server_credentials, server_identity
from fedcore.identity.signing import Identity
from fedcore.ledger.entries import as_text, claimed, hash_of, line_of, sealed
from fedcore.programs.downloads import Downloads
from fedcore.programs.global_model import GlobalModel


@pytest.fixture(scope="module")
def honest(tmp_path_factory):
    fed = Federation(tmp_path_factory.mktemp("ledger"))
    fed.serve_external(3, 4, "--keep-updates")
    fed.sites([adding(1), adding(2), adding(4)], examples=[10, 20, 30])
    fed.stop()
    return fed.folder


class Copy:
    def __init__(self, folder):
        self.folder, self.run, self.ledger = folder, folder / "run", folder / "run/ledger.jsonl"
        self.entries = list(map(json.loads, self.ledger.read_text().splitlines()))

    def place(self, kind, number=0):
        return [place for place, entry in enumerate(self.entries) if entry["kind"] == kind][number]

    def write(self, *, rehash=False, signer=None):
        """A forger can mend the hashes, and with the server's key the seals too."""
        lines = []
        for entry in self.entries:
            if rehash:
                entry |= {"number": len(lines) + 1, "previous": hash_of(lines[-1]) if lines else ""}
            if (
                signer
                and entry["kind"] == "seal"
                and line_of(entry) not in self.ledger.read_bytes().splitlines()
            ):
                entry["signature"] = as_text(server_identity(server_credentials(signer)).sign(sealed(entry)))
            lines.append(line_of(entry))
        self.ledger.write_bytes(b"".join(line + b"\n" for line in lines))

    def audit(self, *witnesses):
        return " ".join(audit(self.run, witnesses, self.folder / "certs", run_code=False))


@pytest.fixture
def copy(honest, tmp_path):
    return Copy(shutil.copytree(honest, tmp_path / "copy"))


def test_an_honest_run_passes_and_the_audit_says_what_it_could_not_check(copy, fed):
    copy.write()
    found = (
        fed.command("audit", copy.run, "--witness", copy.folder, "--certs", copy.folder / "certs")
        .ends()
        .output
    )
    for words in ("12 updates signed by 3 sites", "All 15 seals", "all 4 steps, bit for bit", "No fault"):
        assert words in found
    assert "Not checked" not in found
    shutil.rmtree(copy.run / "updates")
    assert fed.command("audit", copy.run).ends().output.count("Not checked") == 3
    assert copy.entries[copy.place("aggregated")]["shares"] == pytest.approx(
        {"1": 1 / 6, "2": 1 / 3, "3": 0.5}
    )


def test_any_entry_altered_dropped_doubled_or_moved_is_caught(copy):
    original = copy.entries
    for place, entry in enumerate(original):
        before, after = original[:place], original[place + 1 :]
        for changed in (
            [*before, entry | {"note": 1}, *after],
            [*before, *after],
            [*before, entry, entry, *after],
            [*before, *after[:1], entry, *after[1:]] if after else [entry, *before],
        ):
            for rehash in (False, True):
                copy.entries = list(map(dict, changed))
                copy.write(rehash=rehash)
                with pytest.raises(Tampered):
                    copy.audit()


def test_a_fault_is_an_error_that_names_the_entry(copy, fed):
    copy.entries[place := copy.place("update", 4)]["weight"] = 1000
    copy.write()
    assert f"Entry {place + 1} was altered" in fed.command("audit", copy.run).ends(1).log
    assert "had --ledger" in fed.command("audit", ".").ends(2).log


def forge_an_update(copy):
    copy.entries[copy.place("update", -1)]["claim"]["examples"] = 1000


def count_one_twice(copy):
    copy.entries[copy.place("update", -1)] = dict(copy.entries[copy.place("update", 0)])


def inflate_a_weight(copy):
    copy.entries[copy.place("update", -1)]["weight"] = 1000


def misstate_a_share(copy):
    copy.entries[copy.place("aggregated", -1)]["shares"] = dict.fromkeys("123", 1 / 3)


def rewrite_the_past(copy):
    copy.entries.insert(copy.place("aggregated"), {"kind": "late", "site": "1"})


def go_on_after_the_end(copy):
    copy.entries.append({"kind": "aggregated", "shares": {}, "trust": {}})
    copy.entries.append(copy.entries[-2] | {"version": 5, "model": "0" * 64})


def hide_the_end_and_swap_the_model(copy):
    del copy.entries[-1]
    (copy.run / "summary.json").unlink()
    swap_the_model(copy)


def invent_a_site(copy):
    """With a certificate that the server's own key has signed."""
    credentials, key = server_credentials(copy.folder / "certs"), new_key()
    leaf = make_leaf(credentials.certificate, read_key(credentials.key_file), "1", key.public_key(), 1)
    update = copy.entries[place := copy.place("update", -1)]
    update["claim"]["site"], site = "1", Identity("1", key, leaf, None)
    update["signature"] = as_text(site.sign(claimed(update["claim"])))
    copy.entries.insert(place, {"kind": "joined", "site": "1", "certificate": as_text(site.der)})


def swap_the_model(copy):
    save_file({"w": torch.zeros(3)}, copy.run / "model.safetensors")


def swap_an_update(copy):
    path = copy.run / f"updates/{copy.entries[copy.place('update')]['claim']['sha256']}.safetensors"
    save_file({name: tensor + 1 for name, tensor in load_file(path).items()}, path)


@pytest.mark.parametrize(
    ("cheat", "finding"),
    [
        (forge_an_update, "signature is not site"),
        (count_one_twice, "twice"),
        (inflate_a_weight, "other rows"),
        (misstate_a_share, "other weights"),
        (rewrite_the_past, "another history"),
        (go_on_after_the_end, "after the run's last seal"),
        (invent_a_site, "its issuer is not in ca.crt"),
        (hide_the_end_and_swap_the_model, "not the model"),
        (swap_the_model, "not the model"),
        (swap_an_update, "not what the ledger names"),
    ],
)
def test_the_servers_own_key_does_not_let_it_cheat(copy, cheat, finding):
    cheat(copy)
    copy.write(rehash=True, signer=copy.folder / "certs")
    with pytest.raises(Tampered, match=finding):
        copy.audit()


def test_a_ledger_under_another_authority_or_cut_short_is_caught(copy, tmp_path):
    authority.init(tmp_path / "others")
    with pytest.raises(Tampered, match="not from the authority"):
        list(audit(copy.run, [], tmp_path / "others", run_code=False))
    del copy.entries[copy.place("seal", 2) + 1 :]
    copy.write()
    for name in ("summary.json", "model.safetensors"):
        (copy.run / name).unlink()
    assert "has not finished" in copy.audit()
    with pytest.raises(Tampered, match="cut short"):
        copy.audit(copy.folder)


def test_a_server_that_showed_two_sites_different_histories_is_caught(fed):
    """It runs to round two, and then goes on twice from a copy of its folder, once with each site."""
    flags = (2, 4, "--ledger", "--quorum=1", "--patience=1")
    fed.serve_external(*flags)
    for future in [fed.site(n, lambda _, task: "leave" if task.round == 3 else None) for n in (1, 2)]:
        future.result(WAIT)
    fed.server.signal(signal.SIGINT)
    fed.server.ends(1)
    shutil.copytree(fed.run, fed.folder / "fork")
    for site in (1, 2):
        fed.serve_external(*flags)
        fed.site(site, adding(site)).result(WAIT)
        fed.server.ends()
        fed.run.rename(fed.folder / f"shown-to-{site}")
        shutil.copytree(fed.folder / "fork", fed.run)
    for site, other in ((1, 2), (2, 1)):
        own, others = (next(fed.folder.glob(f"site-{name}-*")) for name in (site, other))
        assert "are in it" in " ".join(
            audit(fed.folder / f"shown-to-{site}", [own], fed.certs, run_code=False)
        )
        with pytest.raises(Tampered, match="signed two different histories"):
            list(audit(fed.folder / f"shown-to-{site}", [own, others], fed.certs, run_code=False))


def sending_other_weights(*words):
    Downloads.shortened = lambda _, site, task, weights: {name: own + 1 for name, own in weights.items()}
    forked.command(*words)


def test_a_site_leaves_when_its_model_is_not_the_sealed_one(fed):
    fed.serve_external(1, 2, "--ledger", entry=sending_other_weights)
    with pytest.raises(FedcoreError, match="has not sealed"):
        fed.site(1, adding(1)).result(WAIT)


def test_an_unsigned_update_does_not_count(fed):
    fed.serve_external(1, 1, "--ledger")
    site = fed.raw(1)
    site.reply(site.task(), 1.0)
    assert "the ledger cannot take it" in site.receive("rejection")["reason"]


def test_a_replay_finds_a_server_that_moved_the_model_itself(simulate, monkeypatch, tmp_path):
    def stepped(model, aggregate, *rest, stepped=GlobalModel.stepped):
        aggregate.delta[0] += 0.01 * (model.version == 2)
        return stepped(model, aggregate, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(GlobalModel, "stepped", stepped)
        simulate(rounds=4, keep_updates=True, out="run")
    with pytest.raises(Tampered, match="Version 3 is not"):
        list(audit(tmp_path / "run", [], None, run_code=False))


@pytest.mark.parametrize(
    "options",
    [
        {"mode": "async"},
        {"mode": "semi-async", "codec": "double-ended", "selector": "oort"},
        {"aggregator": "auto", "attack": "sign-flip:share=0.2", "server_step": "adam"},
        {"method": "iflf", "explain": False, "lr": 20},
        {"selector": "frequency", "per_round": 6, "aggregator": "nnm+median"},
        {"method": "branches"},
        {"dp": "local:epsilon=8"},
    ],
)
def test_other_methods_replay_exactly(simulate, tmp_path, options):
    simulate(rounds=6, keep_updates=True, out="run", **options)
    assert "bit for bit" in " ".join(audit(tmp_path / "run", [], None, run_code=False))


def test_a_replay_runs_no_file_unless_asked(simulate, tmp_path):
    (tmp_path / "own.py").write_text("def half(updates):\n    return updates.mean(0) / 2\n")
    simulate(rounds=2, keep_updates=True, out="run", aggregator="own.py:half")
    assert "pass --run-code" in " ".join(audit(tmp_path / "run", [], None, run_code=False))
    assert "bit for bit" in " ".join(audit(tmp_path / "run", [], None, run_code=True))


def test_the_ledger_goes_on_through_a_crash(fed):
    fed.run_through_a_kill(
        {"clients": 3, "rounds": 8, "mode": "semi-async", "server_step": "adam", "keep_updates": True}
    )
    found = " ".join(audit(fed.run, [fed.folder / "runs"], fed.certs, run_code=False))
    assert "resumed 1 time" in found and "bit for bit" in found and "Not checked" not in found
