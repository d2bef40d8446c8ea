import io
import json
import os
import signal
from pathlib import Path

import msgpack
import numpy as np
import pandas
import pytest
import torch
from federation import until
from sklearn.datasets import load_breast_cancer, load_digits
from sklearn.linear_model import LogisticRegression
from torch.nn import functional

import fedcore
from fedcore.errors import BadData, FedcoreError, Refused
from fedcore.identity import authority
from fedcore.identity.signing import Throwaways
from fedcore.sim.parties import VirtualParties
from fedcore.tables.reading import from_frame
from fedcore.vertical import relay
from fedcore.vertical.alignment import Keys
from fedcore.vertical.contributions import contributions
from fedcore.vertical.party import Party
from fedcore.vertical.post import Post

NAMES = ("bank", "insurer", "shop")


@pytest.fixture
def tumours(tmp_path):
    table = load_breast_cancer(as_frame=True).frame.iloc[:, [0, 1, 4, 8, 9, 11, 14, 21, 24, -1]]
    table.assign(id=[f"patient-{n:04}" for n in table.index]).to_csv(tmp_path / "tumours.csv", index=False)
    return {"data": "tumours.csv", "target": "target", "key": "id", "parties": 3, "baseline": False}


@pytest.fixture
def learners(monkeypatch):
    """Each simulated party's, with its weights as they began."""
    found, build = [], Party.do_build

    def spy(party, *terms):
        told = build(party, *terms)
        found.append(party.learner)
        party.learner.began = {name: own.clone() for name, own in party.learner.part.named_parameters()}
        return told

    monkeypatch.setattr(Party, "do_build", spy)
    return found


def central_loss(learners, weights, rows, holder=0):
    embeddings = [
        functional.linear(
            functional.linear(own.inputs[rows], w["bottom.0.0.weight"], w["bottom.0.0.bias"]).relu(),
            w["bottom.0.2.weight"],
            w["bottom.0.2.bias"],
        ).tanh()
        for own, w in zip(learners, weights, strict=True)
    ]
    head = weights[holder]
    hidden = functional.linear(torch.cat(embeddings, 1), head["head.0.weight"], head["head.0.bias"]).relu()
    outputs = functional.linear(hidden, head["head.2.weight"], head["head.2.bias"])
    return functional.cross_entropy(outputs, learners[holder].labels[rows])


@pytest.mark.parametrize(
    "options", [{"method": "split"}, {"method": "vafl", "parties": 2}, {"method": "cascade", "holders": 1}]
)
def test_with_no_delay_the_gradients_are_those_of_central_training(simulate, tumours, learners, options):
    simulate(**tumours | options, optimizer="sgd", lr=0.5, lr_decay=0, penalty=0, rounds=2)
    weights, schedule = [own.began for own in learners], learners[0].schedule
    for step in range(2 * schedule.steps(0)):
        rows = schedule.rows(1 if options["method"] == "vafl" else 0, step)
        gradients = torch.func.grad(central_loss, argnums=1)(learners, weights, rows)
        weights = [{k: w[k] - 0.5 * g[k] for k in w} for w, g in zip(weights, gradients, strict=True)]
    assert step > 20
    for own, expected in zip(learners, weights, strict=True):
        torch.testing.assert_close(dict(own.part.named_parameters()), expected, atol=2e-5, rtol=0)


def test_cascade_averages_the_holders_heads_by_their_rows(simulate, tumours, learners):
    options = {"optimizer": "sgd", "lr": 0.5, "penalty": 0, "rounds": 1, "batch_size": 1000}
    simulate(**tumours, vertical="cascade:merges=1", speeds="equal:seconds=0", **options)
    weights, rows = [own.began for own in learners], [learners[0].schedule.pool(holder) for holder in (0, 1)]
    assert not set(rows[0]) & set(rows[1])
    # The second holder's step may have come before or after the first's gradient moved its own bottom.
    gradients = [torch.func.grad(central_loss, argnums=1)(learners, weights, rows[h], h)[h] for h in (0, 1)]
    mean = sum(len(rows[h]) * gradients[h]["head.2.weight"] for h in (0, 1)) / sum(map(len, rows))
    for holder in learners[:2]:
        moved = (weights[0]["head.2.weight"] - holder.part.head[2].weight) / 0.5
        assert (moved - mean).norm() < 0.02 * mean.norm()


@pytest.mark.parametrize(
    "method", ["afsgd-vp:estimator=svrg", "afsgd-vp:estimator=saga", "vfb2:estimator=saga", "vfb2"]
)
def test_variance_reduction_reaches_the_optimum_at_a_constant_rate(simulate, tumours, learners, method):
    def gap(vertical):
        learners.clear()
        options = {"holders": 2} if method == "vfb2" else {}
        simulate(**tumours, **options, vertical=vertical, lr=0.3, lr_decay=0, penalty=50, rounds=25)
        train = learners[0].schedule.train
        inputs, labels = torch.cat([own.inputs for own in learners], 1)[train], learners[0].labels[train]
        labels = labels | learners[1].labels[train] if options else labels
        best = LogisticRegression(C=2 / 50, tol=1e-10).fit(inputs.double(), labels).coef_[0]
        weight = torch.cat([own.part.bottom.weight.detach() for own in learners], 1)
        return np.abs((weight[1] - weight[0]).numpy() - best).max()

    assert gap(method) < 1e-3 < gap(method.partition(":")[0] + ":estimator=sgd") / 10


def test_vafl_keeps_to_its_bound_on_staleness_and_need_not_wait(simulate, tumours, monkeypatch):
    answer, calls = VirtualParties._answer, []

    def spy(parties, site, call, tensors, size):
        calls.append((call.action, *msgpack.unpackb(tensors["packed"].numpy().tobytes())[1][:2]))
        answer(parties, site, call, tensors, size)

    def oldest():
        """The most steps of the head between an embedding of the slow party and its use."""
        steps, waits = [call for call in calls if call[0] in ("embed", "learn") and call[2] >= 0], []
        for place, (action, stream, step) in enumerate(steps):
            if (action, stream) == ("embed", 2):
                waits.append(
                    sum(call[0] == "learn" for call in steps[place : steps.index(("learn", 2, step))])
                )
        calls.clear()
        return max(waits)

    monkeypatch.setattr(VirtualParties, "_answer", spy)
    options = tumours | {"speeds": "stragglers", "rounds": 8}
    free = simulate(method="vafl", **options).summary
    assert oldest() >= 4
    simulate(method="vafl", max_staleness=2, **options)
    assert oldest() <= 2
    assert free["virtual_seconds"] < simulate(method="split", **options).summary["virtual_seconds"] / 2.5


@pytest.mark.parametrize(
    "options", [{"codec": "top-k"}, {"codec": "qsgd"}, {"vertical": "vafl:noise=0.1,compensation=0.5"}]
)
def test_codecs_noise_and_compensation_still_learn(simulate, options):
    common = {"parties": 3, "rounds": 6, "lr": 0.01, "batch_size": 128, "baseline": False}
    plain, own = (simulate(**common, **more).summary for more in ({}, options))
    assert own["accuracy"] > plain["accuracy"] - 0.04 > 0.88
    assert own["bytes_up"] < 0.3 * plain["bytes_up"] or "codec" not in options


def test_masks_hide_each_term_and_cancel_in_the_sum():
    identities = Throwaways()
    posts = [Post(identities(name), "occasion") for name in "abcd"]
    for post in posts:
        post.meet([own.advert for own in posts])
    first, second = ([post.mask(0, 4096) for post in posts[1:]] for _ in range(2))
    assert not np.sum(first, axis=0).any()
    assert abs(np.unpackbits(first[0].view(np.uint8)).mean() - 0.5) < 0.01
    assert (first[0] != second[0]).all()
    posts[0].send(1, "topic", b"text")
    ((_, sealed),) = posts[0].outbox
    assert posts[1].open(0, sealed).data == b"text"
    for post in posts[1:3]:  # a repeat, and another recipient
        with pytest.raises(FedcoreError, match="cannot be opened"):
            post.open(0, sealed)


def test_the_server_sees_no_key_and_nothing_of_the_letters(simulate, tumours, monkeypatch):
    seen, said, send = [], [], Post.send
    monkeypatch.setattr(
        Post,
        "send",
        lambda post, to, topic, data, *rest: (said.append(data), send(post, to, topic, data, *rest)),
    )
    as_mail = relay.as_mail
    for module in ("fedcore.vertical.relay", "fedcore.sim.parties"):
        monkeypatch.setattr(f"{module}.as_mail", lambda data: (seen.append(data), as_mail(data))[1])
    simulate(**tumours, method="vafl", rounds=1)
    traffic = b"".join(seen)
    assert len(traffic) > 2 * sum(map(len, said)) > 100_000
    assert b"patient-" not in traffic
    assert not any(data[:16] in traffic for data in said if len(data) > 1000)


def test_contributions_are_shapley_values():
    columns = [torch.tensor([[-1.0], [1.0]])] * 3

    def score(some):
        a, b, c = (float(own[1]) for own in some)
        return 4 * a + 2 * a * b + 0 * c

    assert contributions(columns, score) == pytest.approx([5, 1, 0])


def write_parties(folder):
    """Digits in three files, which overlap in 1,500 rows, each in its own order and style."""
    digits = load_digits()
    table = (
        pandas.DataFrame(digits.data).add_prefix("p").assign(digit=digits.target, customer=range(1000, 2797))
    )
    bank = table.iloc[:1700, [*range(16), 64, 65]].sample(frac=1, random_state=1)
    insurer = table.iloc[100:, [65, *range(16, 40)]].sample(frac=1, random_state=2)
    shop = table.iloc[200:, 40:64].assign(Nr=[f" 00{number}" for number in table.customer[200:]])
    bank.to_csv(folder / "bank.csv", index=False)
    insurer.to_csv(folder / "insurer.csv", index=False, sep=";")
    shop[::-1].to_csv(folder / "shop.csv", index=False)
    authority.provide_local(folder / "certs", NAMES, hosts=[])
    return table


def join(fed, name, *options):
    return fed.join(name, f"--data={name}.csv", "--key", "nr" if name == "shop" else "customer", *options)


def test_three_processes_learn_through_kills_and_predict_together(fed):
    table = write_parties(fed.folder)
    flags = ["--method=split", "--parties=3", "--rounds=14", "--batch-size=64", "--lr=0.01"]
    fed.serve(*flags)
    bank, insurer, shop = join(fed, "bank", "--target=digit"), join(fed, "insurer"), join(fed, "shop")
    fed.reaches_round(2)
    insurer.kill()
    fed.server.says("once all are here")
    insurer, done = join(fed, "insurer"), len(fed.events("round"))
    fed.reaches_round(done + 2)
    fed.server.signal(signal.SIGKILL)
    fed.server.ends(-signal.SIGKILL)
    for process in (fed.serve(*flags, "--report"), bank, insurer, shop):
        process.ends()
    summary = fed.summary
    assert [event["round"] for event in fed.events("round")] == list(range(1, 15))
    assert summary["shared_rows"] == 1500
    assert summary["accuracy"] > 0.94 > summary["local_only"] + 0.15
    assert "columns contribute" in (fed.run / "report.html").read_text()
    assert "p20" in summary["per_client"]["insurer"]["columns"]

    parts = {name: next(fed.folder.glob(f"runs/site-{name}-*")) for name in NAMES}
    assert "with the parties" in fed.command("predict", "run", "bank.csv").ends(2).log
    server = fed.command("serve", "--predict=run", "--port", fed.port)
    outputs = [fed.command("predict", parts[name], f"{name}.csv", "--server", fed.address) for name in NAMES]
    found, *others = (process.ends().output for process in outputs)
    server.ends()
    assert others == ["", ""]
    found = pandas.read_csv(io.StringIO(found)).merge(table, on="customer")
    assert found.customer.tolist() == pandas.read_csv(fed.folder / "bank.csv").customer.tolist()
    assert (found.prediction.isna() == (found.customer < 1200)).all()
    assert (found.prediction == found.digit).sum() > 0.97 * 1500

    fed.run.rename(fed.folder / "broken")
    for process in (
        fed.serve(*flags),
        join(fed, "bank", "--target=digit"),
        join(fed, "insurer"),
        join(fed, "shop"),
    ):
        process.ends()
    assert fed.summary["model_sha256"] == summary["model_sha256"]


@pytest.mark.parametrize("separator", [" ", "\N{NO-BREAK SPACE}", ",", ".", "'"])
def test_keys_match_however_their_digits_are_grouped(separator):
    def tokens(keys):
        return Keys(from_frame(pandas.DataFrame({"id": keys})), "id").tokens(b"secret")

    numbers = [7, 1000, 10_230, 1_234_567]
    grouped = [f"{number:,}".replace(",", separator) for number in numbers]
    assert tokens(grouped) == tokens(numbers)
    with pytest.raises(BadData, match="more than once"):
        tokens([*grouped, "10230"])


def test_duplicate_keys_and_an_empty_overlap_get_clear_errors(fed):
    write_parties(fed.folder)
    insurer = pandas.read_csv(path := fed.folder / "insurer.csv", sep=";")
    fed.serve("--method=vafl", "--target=digit")
    bank = join(fed, "bank")
    assert "--key COLUMN" in fed.join("shop", "--data=shop.csv").ends(2).log
    pandas.concat([insurer, insurer.query("customer == 1234")]).to_csv(path, index=False)
    assert "has 1 value more than once: '1234'" in join(fed, "insurer").ends(2).log
    until(lambda: "more than once" in fed.server.log)
    insurer.assign(customer=insurer.customer + 5000).to_csv(path, index=False)
    for process, status in ((join(fed, "insurer"), 1), (bank, 1), (fed.server, 2)):
        assert "no key in common (bank and insurer share 0)" in process.ends(status).log
    assert "1234" not in fed.server.log.replace(str(fed.port), "")


def test_a_party_with_another_secret_cannot_take_part(fed):
    write_parties(fed.folder)
    (fed.folder / "secret").write_text(os.urandom(16).hex())
    fed.serve("--method=vafl", "--target=digit")
    for process in (join(fed, "bank", "--secret=secret"), join(fed, "insurer"), fed.server):
        assert "the same --secret" in process.ends(1).log


@pytest.mark.parametrize("method", ["vafl", "cascade", "afsgd-vp"])
def test_bench_beats_the_holder_alone_and_its_parts_predict_as_one_model(fed, method):
    words = [
        "bench",
        f"--method={method}",
        "--rounds=5",
        "--batch-size=64",
        "--json",
        "--no-report",
        "--out=run",
    ]
    summary = json.loads(fed.command(*words, "--lr", 0.5 if method == "afsgd-vp" else 0.01).ends().output)
    assert summary["accuracy"] > max(0.9, summary["local_only"] + 0.1)
    digits = load_digits()
    predicted = fedcore.load(fed.run).predict(pandas.DataFrame(digits.data / 8 - 1).add_prefix("x"))
    assert (predicted.prediction == digits.target).mean() > 0.9


def test_regression_and_the_baselines(simulate):
    table = pandas.DataFrame(np.random.default_rng(0).normal(size=(600, 3)), columns=list("abc"))
    table.assign(y=table.a + 2 * table.c).to_csv(Path("sum.csv"), index=False)
    options = {"data": "sum.csv", "target": "y", "parties": 3, "rounds": 10}
    joint, pooled, alone = simulate(method=["split", "pooled", "local"], **options).summaries
    assert min(joint["r2"], pooled["r2"]) > 0.97
    assert joint["local_only"] == alone["r2"] < 0.4
    assert [own["contribution"] for own in joint["per_client"].values()] == pytest.approx(
        [0.2, 0, 0.8], abs=0.15
    )


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"method": "vafl", "aggregator": "median"}, "--aggregator has no meaning"),
        ({"method": "vafl", "dp": "local:epsilon=1"}, "--dp has no meaning"),
        ({"method": "vfb2", "codec": "int8"}, "masked sums"),
        ({"method": "split", "holders": 2}, "cascade"),
        ({"method": "ditto"}, "not for --parties"),
        ({"parties": 10}, "9 columns"),
        ({"category": "raduis"}, "no party has"),
        ({"key": "mean texture"}, "more than once"),
    ],
)
def test_what_cannot_work_is_refused(simulate, tumours, options, reason):
    with pytest.raises(Refused, match=reason):
        simulate(**tumours | options)
