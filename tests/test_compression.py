"""Compressed runs: what is carried over, what a download stands for, and what it all saves."""

import numpy as np
import pytest
import torch
from federation import WAIT, Vector, adding, until
from proxy import Proxy
from safetensors.torch import load_file
from test_codecs import transfer_of
from torch import nn

from fedcore.client.courier import Courier
from fedcore.client.memory import SiteMemory
from fedcore.compression import CODECS, SPLITS
from fedcore.compression.broadcast import Replay, Trail, publish
from fedcore.errors import BadUpdate, Refused
from fedcore.messages import Reply, Task
from fedcore.models import Binding

W = "trainable.float32"
OWN_CODEC = """
import numpy as np
from fedcore.compression import Codec, joined

class Whole(Codec):
    feedback = True

    def encode(self, values, random):
        return joined(values.round().astype(np.int16))

    def decode(self, reader, size):
        return reader.last(np.int16, size).astype(np.float32)
"""


def noise(size, seed):
    return torch.randn(size, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("codec", ["top-k", "sign:feedback=true", "skip:most=2"])
def test_what_was_sent_and_what_is_kept_add_up_through_rejections_and_restarts(tmp_path, codec):
    transfer, start = transfer_of(2000, codec=codec), {W: noise(2000, 99)}
    trained = sent = torch.zeros(2000)
    lineage, withheld = (), []
    for number in range(1, 10):
        courier = Courier("a", transfer, memory := SiteMemory(tmp_path, "unsent"))
        task = Task(id=number, kind="train", lineage=lineage, threshold=1e9 if "skip" in codec else None)
        reply, tensors = courier.pack(task, Reply(task=number), {W: start[W] + noise(2000, number)}, start)
        if number != 4:  # which the server rejects
            lineage, trained = (number,), trained + noise(2000, number)
            sent = sent + (0 if reply.withheld else transfer.unpack(task, tensors["packed"]).delta)
            withheld.append(reply.withheld)
    kept = memory.recall(Task(id=10, kind="train", lineage=lineage))["delta"]
    assert kept.norm() > 10
    torch.testing.assert_close(sent + kept, trained, atol=1e-4, rtol=0)
    assert withheld == ([True, True, False] * 3 if "skip" in codec else [False] * 8)[:8]
    assert len(list(tmp_path.iterdir())) == 1


def test_the_skip_threshold_is_the_root_mean_square_of_the_last_ten_steps():
    codec = CODECS.build("skip:c=4")
    assert codec.terms() == {}
    for step in range(15):
        codec.moved(torch.ones(1), torch.ones(1) + step)
    assert codec.terms()["threshold"] == pytest.approx(2 * np.sqrt(np.mean(np.arange(5, 15) ** 2)))


def test_steps_lead_from_any_recent_version_to_the_servers_and_never_outweigh_it():
    transfer, versions, trail = transfer_of(2000, codec="double-ended"), [{W: noise(2000, 0)}], Trail()
    weights = versions[0][W]
    for version in range(80):
        weights = weights + noise(2000, version) / 100 * (version < 20)
        segments, trail = publish(transfer, versions[-1], trail, weights, version)
        assert (segments[W] != versions[-1][W]).sum() <= 200
        versions.append(segments)
    torch.testing.assert_close(versions[-1][W], weights, atol=1e-5, rtol=0)  # nothing was lost for good
    assert 30 < len(trail.steps) < 80 and trail.since(len(trail.steps) + 1) is None
    assert len(trail.since(len(trail.steps))) <= 4 * 2000
    for behind in (0, 1, 30):  # the server believes it to be 30 behind
        assert (
            Replay(transfer).caught_up(versions[-1 - behind], behind, trail.since(30))[W].equal(segments[W])
        )
    with pytest.raises(BadUpdate, match="do not lead"):
        Replay(transfer).caught_up(versions[0], 5, trail.since(5))


@pytest.mark.parametrize(
    ("codec", "dtype", "mode"),
    [
        ("double-ended", torch.float32, "sync"),
        ("double-ended", torch.bfloat16, "async"),
        ("sign", torch.float64, "semi-async"),
        ("sketch", torch.float32, "sync"),
    ],
)
def test_sites_that_miss_steps_hold_the_same_model_for_a_fraction_of_the_bytes(fed, codec, dtype, mode):
    seen = {}

    def body(model, task):
        assert seen.setdefault(task.version, model[0].w.data.clone()).equal(model[0].w)
        model[0].w.data += noise(20_000, task.round) / 10
        model[1](torch.tensor([[4.0], [6.0]]))

    fed.serve_external(5, 20, "--per-round=3", "--codec", codec, "--mode", mode)
    models = [nn.Sequential(Vector(20_000, 0, dtype), nn.BatchNorm1d(1, affine=False)) for _ in range(5)]
    for final in fed.sites([body] * 5, models):
        assert final[0].w.equal(fed.model["0.w"]) and final[0].w.any()
        assert final[1].running_mean == fed.model["1.running_mean"] > 2
    assert fed.summary["rejected"] == 0
    assert fed.summary["bytes_down"] < 60 * 20_000 * dtype.itemsize / 3


def test_a_site_that_returns_catches_up_and_keeps_what_it_had_not_sent(fed):
    """With nothing new to add, error feedback must deliver the one update, a few entries at a time."""
    fed.serve_external(1, 60, "--codec=double-ended:bits=32,share=0.05")

    def once(model, task):
        model.w.data += noise(2000, 0) * (task.round == 1)
        return "leave" if task.round == 6 else None

    fed.site(1, once, Vector(2000)).result(WAIT)
    (final,) = fed.sites([adding(0)], [Vector(2000, 7.0)])
    torch.testing.assert_close(final.w.data, noise(2000, 0))
    assert final.w.equal(fed.model["w"])


def test_the_byte_count_is_what_crossed_the_wire(fed):
    fed.serve_external(1, 20, "--codec=int8")
    proxy = fed.closing(Proxy(fed.port))
    fed.site(1, adding(1), Vector(100_000), server=f"127.0.0.1:{proxy.port}").result(WAIT)
    fed.server.ends()
    assert fed.summary["bytes_up"] == pytest.approx(400_000 + 20 * 100_800, rel=0.005)
    assert 0 < proxy.bytes_up - fed.summary["bytes_up"] < 10_000  # TLS


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (np.array([2, 0, 0, 0] + [0] * 9 + [255], np.uint8), "entries that the model does not have"),
        (np.full(4, 255, np.uint8), "more entries than the codec keeps"),
        (np.frombuffer(b"\1\0\0\0" + np.float32("nan").tobytes() * 2 + b"\0\0\0\x80", np.uint8), "NaN"),
        (np.zeros(5000, np.uint8), "uint8 of up to"),
    ],
)
def test_a_bad_encoding_is_rejected_alone(fed, data, reason):
    fed.serve_external(2, 1, "--codec=top-k:bits=2")
    honest, bad = fed.site(1, adding(1)), fed.raw(2)
    bad.send("reply", {"packed": data}, task=bad.task()["id"], examples=10)
    assert honest.result(WAIT).w.tolist() == [1, 1, 1]
    assert reason in until(lambda: fed.events("rejected"))[0]["reason"]


def test_a_codec_from_a_file_runs_only_where_the_site_names_it(fed):
    (path := fed.folder / "own.py").write_text(OWN_CODEC)
    fed.serve_external(1, 5, "--codec=own.py:Whole")
    with pytest.raises(Refused, match="runs no file that its server names"):
        fed.site(1, adding(0.4)).result(WAIT)
    assert fed.site(1, adding(0.4), codec=f"{path}:Whole").result(WAIT).w.tolist() == [2, 2, 2]


def test_the_defaults_meet_their_savings_on_digits(simulate):
    plain, top_k, both = simulate(codec=[None, "top-k", "double-ended"], workers=1).table.itertuples()
    assert plain.bytes_up > 50 * top_k.bytes_up
    assert plain.bytes_up + plain.bytes_down > 15 * (both.bytes_up + both.bytes_down)
    assert min(top_k.accuracy, both.accuracy) > plain.accuracy - 0.01


@pytest.mark.parametrize("mode", ["sync", "semi-async", "async"])
@pytest.mark.parametrize("codec", CODECS.pieces)
def test_every_codec_learns_in_every_mode(simulate, codec, mode):
    summary = simulate(codec=codec, mode=mode, clients=4, partition="iid", rounds=25, epochs=1).summary
    assert summary["accuracy"] > 0.7 and summary["rejected"] == 0


def test_deep_layers_travel_only_in_their_rounds_and_sites_go_on_with_their_own(fed):
    seen = []

    def body(model, task):
        seen.append((model[0].weight.data.max().item(), model[1].weight.data.max().item()))
        adding(1)(model, task)

    model = nn.Sequential(nn.Conv1d(1, 1, 1), nn.Linear(100, 100))
    nn.utils.vector_to_parameters(torch.zeros(10_102), model.parameters())
    fed.serve_external(1, 7, "--split=layerwise:period=3,deep_rounds=1")
    fed.sites([body], [model])
    assert seen == [(0, 0), (1, 1), (2, 2), (3, 3), (4, 4), (5, 3), (6, 4)]
    assert (fed.model["0.weight"].max(), fed.model["1.weight"].max()) == (7, 4)
    for way in ("bytes_up", "bytes_down"):
        sent = np.diff([event[way] for event in fed.events("round")])
        assert (sent > 40_000).tolist() == [True, True, False, False, True, False]


def test_layers_are_in_the_order_of_their_numbers():
    split, layout = (
        SPLITS.build("branches"),
        Binding(nn.Sequential(*(nn.Linear(2, 2) for _ in range(11)))).layout,
    )
    split.prepare(layout, 2)
    left_out = layout.views({W: ~split.entries(1, torch.tensor([3, 0]))})
    assert {name: own.tolist() for name, own in left_out.items() if own.any()} == {
        "10.weight": [[False, False], [True, True]],
        "10.bias": [False, True],
    }


def test_a_site_sends_only_the_branches_of_its_classes(simulate):
    options = {"model": "linear", "partition": "shards:per_client=1", "rounds": 5, "speeds": "equal"}
    whole, split = simulate(mode="async", server_step="mix", split=[None, "branches"], **options).summaries
    assert split["bytes_up"] < whole["bytes_up"] / 5
    assert split["rejected"] == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"codec": "topk"}, "Did you mean 'top-k'"),
        ({"codec": "top-k:bits=16"}, "from 1 to 8, or 32"),
        ({"codec": "top-k", "aggregator": "nnm+median"}, "nearly always zero"),
        ({"codec": "sketch", "aggregator": "krum"}, "only a sum"),
        ({"codec": "sketch", "selector": "fedat"}, "only a sum"),
        ({"codec": "sketch", "selector": "threshold"}, "needs single updates"),
        ({"codec": "sign", "split": "layerwise"}, "steps of the whole model"),
        ({"codec": "int8", "selector": "pyramid"}, "thins uploads itself"),
        ({"split": "layerwise", "model": "linear"}, "both shallow and deep"),
        ({"split": "branches:head=nothing"}, "These have: 2"),
        ({"split": "branches", "aggregator": "krum"}, "get round a rule"),
    ],
)
def test_what_cannot_work_is_refused(simulate, options, message):
    with pytest.raises(Refused, match=message):
        simulate(**options)


@pytest.mark.parametrize(
    "options",
    [
        {"codec": "double-ended", "per_round": 2},
        {"codec": "sketch"},
        {"codec": "skip:c=4", "aggregator": "temporal"},
        {"codec": "top-k", "aggregator": "dvw"},
        {"codec": "qsgd", "split": "branches", "local": "aso"},
    ],
)
def test_a_run_killed_with_its_sites_resumes_to_the_simulated_model(fed, simulate, options):
    options = options | {"clients": 3, "rounds": 10, "epochs": 1, "model": "mlp:hidden=16"}
    fed.run_through_a_kill(options)
    simulated = simulate(**options).summary
    torch.testing.assert_close(
        fed.model, load_file(f"{simulated['folder']}/model.safetensors"), atol=1e-4, rtol=0
    )
    assert fed.summary["rejected"] == 0
