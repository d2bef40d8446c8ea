"""Secure aggregation: the arithmetic, a server that lies, and real sites that die."""

import contextlib
import math
import os
import signal
import threading
from itertools import combinations

import forked
import numpy as np
import pandas
import pytest
import torch
from cryptography.hazmat.primitives.asymmetric import rsa
from federation import WAIT, Vector, adding, dying_in_round_five, in_thread, until
from scipy import stats

import fedcore
from fedcore.errors import BadUpdate
from fedcore.identity import authority, certificates
from fedcore.identity.signing import Authority, Identity, Throwaways
from fedcore.messages import PHASES, Step
from fedcore.secure import graph, shamir
from fedcore.secure.masker import Masker
from fedcore.secure.ring import LEVELS, Ring
from fedcore.secure.summing import SecureSum
from fedcore.secure.terms import Term
from fedcore.sim.port import VirtualPort, run_to_end
from fedcore.wire.frames import TensorSpec

SECURE, RUN, SIZE = "--secure-aggregation", "0" * 16, 50_000
ONE_NUMBER = Ring(0, {"x": TensorSpec("int64", (1,))})


def test_any_threshold_of_shares_gives_the_secret_and_fewer_do_not():
    for secret in (os.urandom(32), bytes(32), b"\xff" * 32):
        shares = list(enumerate(shamir.split(secret, 6, 4)))
        assert {shamir.combine(dict(some), 4) for some in combinations(shares, 4)} == {secret}
        assert secret not in {shamir.combine(dict(some), 3) for some in combinations(shares, 3)}


def test_the_largest_group_at_the_edge_of_the_range_does_not_overflow():
    sites, values = 10_000, torch.tensor([1.0, -1.0, 1e-3])
    exact = {
        "a": torch.tensor([1e100, -1e100, 2.0**48 - 1, 1e-30], dtype=torch.float64),
        "n": torch.tensor([7]),
    }
    ring = Ring(3, {"a": TensorSpec("float64", (4,)), "n": TensorSpec("int64", (1,))})
    term, total = ring.encode(values, 1 / sites, exact), np.zeros(ring.nbytes, np.uint8)
    for _ in range(sites):
        ring.add(total, term)
    mean, sums = ring.decode(total)
    assert mean.tolist() == pytest.approx(values.tolist(), abs=sites / LEVELS / 2)
    assert sums["a"].tolist() == pytest.approx((sites * exact["a"]).tolist(), rel=1e-12, abs=0)
    assert sums["n"].tolist() == [70_000]


@pytest.mark.parametrize("size", [21, 100, 1000])
def test_a_sparse_graph_is_mutual_and_bears_the_loss_of_three_in_ten(size):
    neighbours, random = graph.neighbours_of(list(map(str, range(size))), 3, RUN), np.random.default_rng(0)
    table = np.array([neighbours[str(site)] for site in range(size)], int)
    assert all(site in table[other] for site in range(size) for other in table[site, ::7])
    assert table.shape[1] < min(size - 1, 25 * math.log(size))
    lost = (random.permutation(size) < 0.3 * size for _ in range(20))
    assert (
        sum(
            ((~gone[table]).sum(axis=1) + ~gone).min() < graph.threshold_for(table.shape[1], 3)
            for gone in lost
        )
        <= 1
    )


class Group:
    """Sites in memory. Site `n` holds the number 2**n, so a sum shows who is in it."""

    def __init__(self, size, minimum=3):
        self.identities = Throwaways()
        self.maskers = {str(n): Masker(RUN, self.identities(str(n)), minimum) for n in range(size)}
        self.adverts = {
            name: masker.hold(Term({"x": torch.tensor([2 ** int(name)])}), 10).advert
            for name, masker in self.maskers.items()
        }
        self.refusals = []

    def total(self, tamper=lambda site, step: step, minimum=3, weights=None):
        async def ask(steps):
            for site, step in steps.items():
                try:
                    if step := tamper(site, step):
                        yield site, *self.maskers[site].answer(step)
                except BadUpdate as error:
                    self.refusals.append(str(error))

        summing = SecureSum(ONE_NUMBER, self.adverts, minimum, RUN, ask, VirtualPort().compute)
        return int(run_to_end(summing.run(weights)).sums["x"])


def test_a_large_group_sums_with_dropouts_in_every_phase():
    gone = dict(zip(map(str, range(8)), PHASES * 2, strict=True))
    total = Group(40).total(lambda site, step: None if gone.get(site) == step.phase else step)
    assert total == sum(2**n for n in range(40) if gone.get(str(n)) not in ("share", "mask"))


def changing(phase, /, **changes):
    def tamper(site, step):
        new = {key: change(site, step) for key, change in changes.items()} if step.phase == phase else {}
        return step.model_copy(update=new)

    return tamper


def test_sites_refuse_keys_that_the_server_has_put_in():
    for forge in (
        lambda group, advert: advert._replace(mask_key=os.urandom(32)),
        lambda group, advert: Masker(RUN, Throwaways()("0"), 3).hold(Term({}), 10).advert,
        lambda group, advert: Masker(RUN, group.identities("0", ["host"]), 3).hold(Term({}), 10).advert,
        lambda group, advert: Masker("1" * 16, group.identities("0"), 3).hold(Term({}), 10).advert,
    ):
        group = Group(4)
        group.adverts["0"] = forge(group, group.adverts["0"])
        with pytest.raises(BadUpdate):
            group.total()
        assert sum("site 0" in refusal for refusal in group.refusals) == 3


@pytest.mark.parametrize(
    ("tamper", "refusal"),
    [
        (changing("share", threshold=lambda *_: 3), "a minority"),
        (changing("share", adverts=lambda _, step: step.adverts[:1] * 6), "names a site twice"),
        (changing("share", weights=lambda *_: (0.9, *[0.01] * 6)), "single out"),
        (changing("share", bound=lambda site, _: 1 + 1e6 * int(site)), "told otherwise"),
        *[
            (changing(phase, letters=lambda _, step: step.letters[:2]), "fewer than 4")
            for phase in PHASES[1:]
        ],
        (changing("mask", letters=lambda _, s: tuple((n, bytes(49)) for n, _ in s.letters)), "altered"),
        (changing("confirm", phase=lambda *_: "unmask"), "holds nothing"),
    ],
)
def test_sites_stop_a_server_that_lies(tamper, refusal):
    with pytest.raises(BadUpdate):
        (group := Group(7)).total(tamper)
    assert len(group.refusals) == 7 and all(refusal in own for own in group.refusals)


def test_no_sum_has_fewer_sites_than_they_were_promised():
    with pytest.raises(BadUpdate):
        (group := Group(4, minimum=5)).total(minimum=3)
    assert all("fewer than 5" in refusal for refusal in group.refusals) and group.refusals


def test_no_site_gives_both_secrets_of_another_or_answers_twice():
    group, given = Group(7), {}
    for name, masker in group.maskers.items():

        def answer(step, name=name, answer=masker.answer):
            answered = answer(step)
            given.setdefault(name, []).extend(owner for owner, _ in answered.turn.revealed)
            return answered

        masker.answer = answer
    # Three sites are told that site 0 has dropped out, and the others that it has not.
    without = changing(
        "confirm", letters=lambda s, step: tuple(x for x in step.letters if s not in "123" or x[0] != "0")
    )
    with contextlib.suppress(BadUpdate):
        group.total(without)
    assert all(len(owners) == len(set(owners)) for owners in given.values()) and given["1"][0] == "0"
    with pytest.raises(BadUpdate, match="holds nothing"):
        group.maskers["4"].answer(Step(phase="confirm"))


def change_of(site):
    return torch.from_numpy(np.random.default_rng(site).normal(size=SIZE).astype(np.float32))


def train(site, address, before=lambda: None):
    model = Vector(SIZE)
    with fedcore.join(model, id=site, examples=10 * site, server=address) as rounds:
        for task in rounds:
            before()
            model.w.data += change_of(site)
            task.report(loss=site)


def sites_that_die(sites, phase, address):
    together = threading.Barrier(len(sites), lambda: os.kill(os.getpid(), signal.SIGKILL))

    def answer(masker, step, answer=Masker.answer):
        return together.wait() if step.phase == phase else answer(masker, step)

    Masker.answer = answer
    before = together.wait if phase == "advertise" else lambda: None
    for future in [in_thread(train, site, address, before) for site in sites]:
        future.result()


def recording_uploads(*words):
    def add(ring, total, upload, add=Ring.add):
        np.save(f"upload-{os.urandom(4).hex()}.npy", upload)
        add(ring, total, upload)

    Ring.add = add
    forked.command(*words)


@pytest.mark.parametrize("phase", ["advertise", *PHASES])
def test_three_of_ten_sites_die_and_the_sum_is_the_plain_quantised_one(fed, phase, monkeypatch):
    monkeypatch.chdir(fed.folder)
    authority.provide_local(fed.certs, list(map(str, range(1, 11))), hosts=[])
    fed.serve_external(10, 1, SECURE, "--patience=6", entry=recording_uploads)
    fed.fork(sites_that_die, dying := (2, 5, 9), phase, fed.address)
    for future in [in_thread(train, site, fed.address) for site in range(1, 11) if site not in dying]:
        future.result(WAIT)
    fed.server.ends()

    offered = [site for site in range(1, 11) if phase != "advertise" or site not in dying]
    summed = [site for site in offered if phase in ("confirm", "unmask") or site not in dying]
    scale = LEVELS / 1024 / sum(offered)
    plain = sum(np.round(change_of(site).double().numpy() * (site * scale)) for site in summed)
    assert np.array_equal(np.round(fed.model["w"].double().numpy() * scale * sum(summed)), plain)
    assert sorted(int(event["site"]) for event in fed.events("update")) == summed
    assert fed.events("round")[0]["loss"] == pytest.approx(np.average(summed, weights=summed))
    assert not any(own["reported"] for own in fed.summary["per_client"].values())

    uploads = [np.load(path) for path in fed.folder.glob("upload-*.npy")]
    assert len(uploads) == len(summed)
    for words in (own[-4 * SIZE :].view(np.uint32) for own in uploads):
        assert stats.chisquare(np.bincount(words.view(np.uint8))).pvalue > 1e-7
        assert stats.kstest(words / 2**32, "uniform").pvalue > 1e-7
    everything = sum(own[-4 * SIZE :].view(np.uint32) for own in uploads)  # each site's own mask is still on
    assert stats.kstest(everything / 2**32, "uniform").pvalue > 1e-7


def test_a_buffer_is_weighed_by_rows_and_staleness_over_sockets(fed):
    fed.serve_external(5, 4, SECURE, "--mode=semi-async", "--buffer=3")
    steps, rows = [1.0, 2.0, 4.0, 8.0, 16.0], [10, 20, 30, 40, 50]
    fed.sites([adding(step, seconds=step / 200) for step in steps], examples=rows)
    updates = pandas.DataFrame(fed.events("update"))
    updates["moved"] = (
        [steps[int(site) - 1] for site in updates.site] * updates.examples / (1 + updates.staleness) ** 0.5
    )
    buffers = updates.groupby("version")
    assert updates.staleness.max() > 0 and set(buffers.size()) == {3}
    assert fed.model["w"].tolist() == pytest.approx(
        [(buffers.moved.sum() / buffers.examples.sum()).sum()] * 3
    )


def test_updates_beyond_the_range_are_never_clipped_and_buffers_are_summed_too(fed):
    fed.serve_external(3, 3, SECURE)
    models = [torch.nn.BatchNorm1d(2) for _ in range(3)]

    def body(step):
        def move(model, task):
            model.bias.data += step
            model.running_var.fill_(step * 1e6)
            model.num_batches_tracked += 4

        return move

    fed.sites([body(1e6), body(2e6), body(3e6)], models)
    assert ["outgrew" in event["reason"] for event in fed.events("unchanged")] == [True]
    assert fed.model["bias"].tolist() == pytest.approx([4e6] * 2)
    assert fed.model["running_var"].tolist() == pytest.approx([2e12] * 2)
    assert fed.model["num_batches_tracked"] == 8


def test_too_few_sites_leave_the_model_as_it_was(fed):
    fed.serve_external(3, 2, SECURE)
    leaving = fed.site(3, lambda model, task: "leave" if task.round == 2 else adding(1)(model, task))
    for site in (1, 2):
        fed.site(site, adding(1), give_up=1)
    leaving.result(WAIT)
    fed.server.says("Too few sites remain")
    assert {event["version"] for event in until(lambda: fed.events("update"))} == {1}


def patients(rows=600):
    random = np.random.default_rng(0)
    frame = pandas.DataFrame(
        {
            "age": random.normal(50, 10, rows).round(),
            "income": random.lognormal(10, 2, rows),
            "dose": random.normal(3e-7, 1e-7, rows),
            "ward": random.choice(["East", "West", "North"], rows),
            "site": np.resize(["a", "b", "c"], rows),
        }
    )
    return frame.assign(ill=np.where(frame.age + random.normal(0, 3, rows) > 50, "yes", "no"))


@pytest.mark.parametrize(
    "options", [{}, {"codec": "sketch:size=0.9,rows=1,share=0.3"}, {"mode": "semi-async"}]
)
def test_a_table_gets_the_encoding_and_the_model_of_a_plain_run(simulate, options):
    patients().to_csv("all.csv", index=False)
    options = options | {"data": "all.csv", "target": "ill", "rounds": 3, "aggregator": "fedavg", "quorum": 3}
    plain, secure = simulate(**options, secure_aggregation=[False, True]).summaries
    theirs, ours = (fedcore.load(summary["folder"]) for summary in (plain, secure))
    for a, b in zip(theirs.preparation.features, ours.preparation.features, strict=True):
        assert (a.levels, a.log, a.shares) == (b.levels, b.log, b.shares)
        assert (b.center, b.scale) == pytest.approx((a.center, a.scale), rel=1e-9, abs=0)
    torch.testing.assert_close(ours.module.state_dict(), theirs.module.state_dict(), atol=1e-4, rtol=0)
    assert (secure["accuracy"], secure["f1"]) == (plain["accuracy"], plain["f1"])
    assert {own["accuracy"] for own in secure["per_client"].values()} == {None}


def test_hospitals_sum_their_tables_securely_through_a_crash(fed):
    flags = ["--target=ill", "--clients=3", "--rounds=8", SECURE, "--ledger"]
    authority.provide_local(fed.certs, ["a", "b", "c"], hosts=[])
    fed.serve(*flags, entry=dying_in_round_five)
    for name, own in patients().groupby("site"):
        own.drop(columns="site").to_csv(fed.folder / f"{name}.csv", index=False)
    sites = [fed.join(name, f"--data={name}.csv", "--require-secure-aggregation") for name in "abc"]
    fed.server.ends(-signal.SIGKILL)
    fed.serve(*flags).ends()
    assert all("Test accuracy here" in site.ends().log for site in sites)
    assert fed.summary["accuracy"] > 0.8 and fed.summary["updates"] == 24
    assert "sums over 3 or more sites" in fed.server.log
    found = fed.command("audit", "run", "--witness=runs", "--certs=certs").ends().output
    assert "sites a, b" in found and "not recorded" not in found


@pytest.mark.parametrize("new_key", [certificates.new_key, lambda: rsa.generate_private_key(65537, 2048)])
def test_an_organisations_own_keys_sign_too(new_key):
    issuer, key = certificates.make_authority(issuer_key := new_key(), "Study", 1), new_key()
    leaf = certificates.make_leaf(issuer, issuer_key, "north", key.public_key(), 1)
    own = Identity("north", key, leaf, Authority([issuer]))
    own.authority.verify_site("north", own.der, b"this", own.sign(b"this"))
    for site, content in (("south", b"this"), ("north", b"that")):
        with pytest.raises(BadUpdate):
            own.authority.verify_site(site, own.der, content, own.sign(b"this"))
