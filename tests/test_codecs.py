"""Each codec against its definition, and against bytes that are not what it wrote."""

import math

import numpy as np
import pytest
import torch
from federation import Vector
from test_aggregation import attached, update

from fedcore.completion import make_job
from fedcore.compression import CODECS, Reader
from fedcore.compression.bits import packed, packed_places
from fedcore.compression.codec import decoded
from fedcore.compression.sketch import Hashes
from fedcore.compression.sparse import SAMPLE, largest
from fedcore.compression.transfer import Transfer, pieces_of
from fedcore.errors import BadUpdate, Diverged
from fedcore.messages import Task
from fedcore.models import Binding
from fedcore.programs.plan import make_plan
from fedcore.wire.frames import TensorSpec

ALL = [*CODECS.pieces, "top-k:bits=32", "top-k:bits=8,share=1", "top-k:bits=1", "qsgd:levels=127,block=8"]
TASK = Task(id=1, kind="train", round=1)


def normal(size, seed=0):
    return np.random.default_rng(seed).standard_normal(size, np.float32)


def through(spec, values, seed=0):
    """The bytes, and what they decode to."""
    codec, values = CODECS.build(spec), np.asarray(values, np.float32)
    before, data = values.copy(), codec.encode(values, np.random.default_rng(seed))
    assert np.array_equal(values, before), "the input was changed"
    assert data.dtype == np.uint8 and len(data) <= codec.most_bytes(len(values))
    return data, decoded(codec, data, len(values), torch.float32).numpy()


def transfer_of(size, **options):
    job = make_job(options)
    return Transfer(job, *pieces_of(job), Binding(Vector(size)).layout, classes=0)


@pytest.mark.parametrize("width", [1, 3, 8, 13])
def test_numbers_take_their_width_in_bits(width):
    numbers = np.random.default_rng(width).integers(2**width, size=1000)
    data = packed(numbers, width)
    assert len(data) == 125 * width
    assert Reader(data).numbers(1000, width).tolist() == numbers.tolist()


@pytest.mark.parametrize("count", [0, 1, 100, 5000, 30_000, 90_000, 100_000])
def test_places_take_little_more_than_their_entropy(count):
    size = 100_000
    places = np.sort(np.random.default_rng(count).choice(size, count, replace=False))
    data = packed_places(places, size)
    assert Reader(data).places(count, size).tolist() == places.tolist()
    least = (math.lgamma(size + 1) - math.lgamma(count + 1) - math.lgamma(size - count + 1)) / math.log(2)
    assert 8 * len(data) <= (size if count > size / 2 else 1.06 * least + 140)


@pytest.mark.parametrize(
    ("spec", "bits", "error"),
    [("fp16", 16, 3e-4), ("bf16", 16, 2e-3), ("int8", 8.07, 1e-2), ("qsgd", 4.07, 1.3), ("sign", 1, 0.61)],
)
@pytest.mark.parametrize("scale", [1e-12, 1, 1e12])
def test_bits_and_error_at_any_scale(spec, bits, error, scale):
    values = normal(100_003) * np.float32(scale)
    data, result = through(spec, values)
    assert 8 * len(data) / len(values) == pytest.approx(bits, abs=0.01)
    assert np.linalg.norm((result - values) / scale) < error * np.linalg.norm(values / scale)


@pytest.mark.parametrize("spec", [spec for spec in ALL if spec != "sketch"])
@pytest.mark.parametrize("size", [1, 7, 513])
def test_zeros_and_equal_values_of_any_length(spec, size):
    assert through(spec, np.zeros(size))[1].tolist() == [0] * size
    result = through(spec, np.full(size, -0.25))[1]
    assert result.max() <= 0 and (result.min() == pytest.approx(-0.25) or "qsgd" in spec)


def test_fp16_is_numpys_where_that_does_not_underflow():
    values = normal(1000).clip(0.01, None)
    assert through("fp16", values)[1].tolist() == values.astype(np.float16).tolist()


def test_qsgd_is_unbiased_on_its_grid_and_within_its_bound():
    values, levels = normal(64), 3
    results = np.stack([through("qsgd:levels=3,block=64", values, seed)[1] for seed in range(4000)])
    steps = results * levels / np.linalg.norm(values)
    assert np.allclose(steps, steps.round(), atol=1e-4)
    assert np.abs(results - values).max() < np.linalg.norm(values) / levels
    assert np.abs(results.mean(axis=0) - values).max() < 0.08
    assert ((results - values) ** 2).sum(axis=1).mean() < math.sqrt(64) / levels * (values**2).sum()


@pytest.mark.parametrize("bits", [1, 2, 5, 32])
def test_top_k_keeps_the_largest_and_is_a_projection(bits):
    values = normal(5000) ** 3
    result = through(f"top-k:share=0.1,bits={bits}", values)[1]
    kept = sorted(sorted(range(5000), key=lambda place: -abs(values[place]))[:500])
    assert np.flatnonzero(result).tolist() == kept
    assert len(set(result[kept])) <= 2**bits
    assert (result - values) @ result == pytest.approx(0, abs=1e-5 * float(result @ result))
    assert bits < 32 or np.array_equal(result[kept], values[kept])


def test_a_tasks_kept_share_is_exact_and_small():
    transfer, task = transfer_of(10), TASK.model_copy(update={"kept": 0.3})
    change = torch.tensor([1.0, -9, 2, 8, 0, 0, -3, 0, 7, 0])
    sent = transfer.pack(task, change, None, np.random.default_rng())
    assert len(sent) == 4 + 3 * 4 + 2
    assert torch.equal(transfer.unpack(task, sent).delta, change * (change.abs() > 3))


def test_a_zero_gets_either_sign():
    result = through("sign", [3, -1] + [0] * 4000)[1]
    assert result[:2].tolist() == [2, -2]
    assert abs(result[2:].mean()) < 0.1


def test_polyline_gives_the_map_formats_example():
    """That format has two streams in turn, and here each is encoded alone."""
    first, second = (
        through("polyline:precision=5", pair)[0].tobytes() for pair in ([38.5, 40.7], [-120.2, -120.95])
    )
    assert (first[:5] + second[:5] + first[5:] + second[5:]).hex() == "5f707e69467e70737c555f756c4c6e6e7143"


def test_polyline_is_within_half_a_unit_across_its_blocks():
    values = normal(200_000) * 10.0 ** np.random.default_rng(0).integers(-5, 2, 200_000)
    assert np.abs(through("polyline:precision=3", values)[1] - values).max() < 0.505e-3


def test_a_sketch_is_linear_and_finds_the_heavy_entries():
    hashes, values = Hashes(10_001, 5, 500), normal(10_001) / 100
    values[heavy := np.arange(7, 10_001, 1000)] = np.arange(1, 11) * (-1) ** np.arange(10)
    table, other = hashes.sketch(values), normal(10_001, 1)
    assert np.allclose(table + hashes.sketch(other), hashes.sketch(values + other), atol=1e-4)
    estimate = hashes.estimate(table)
    assert sorted(np.argsort(-abs(estimate))[:10]) == heavy.tolist()
    assert np.allclose(estimate[heavy], values[heavy], atol=0.15)


def test_fetchsgd_follows_the_papers_server():
    size, rows, columns, count = 200, 3, 30, 4
    hashes = Hashes(size, rows, columns)
    units = np.stack([hashes.sketch(unit) for unit in np.eye(size, dtype=np.float32)])
    assert (abs(units).sum(axis=2) == 1).all()
    plan = make_plan(make_job({"codec": "sketch:size=0.45,rows=3,share=0.02,momentum=0.5"}))
    rule, momentum, error = (
        attached(plan.aggregator, size),
        np.zeros((rows, columns)),
        np.zeros((rows, columns)),
    )
    for number in range(4):
        deltas = [normal(size, 2 * number + site) ** 3 for site in (0, 1)]
        for site, delta in enumerate(deltas):
            rule.add(update(site, hashes.sketch(delta).ravel()))
        momentum = 0.5 * momentum + np.tensordot(np.mean(deltas, axis=0), units, 1)
        error = error + momentum
        estimate = np.median((units * error).sum(axis=2), axis=1)
        step = rule.result().delta.numpy()
        moved = np.flatnonzero(step)  # entries that share a cell tie, so compare the magnitudes
        assert np.allclose(np.sort(abs(step[moved])), np.sort(abs(estimate))[-count:], rtol=1e-4)
        assert np.allclose(step[moved], estimate[moved], rtol=1e-4)
        momentum[units[moved].any(axis=0)] = error[units[moved].any(axis=0)] = 0
        rule.reset()


@pytest.mark.parametrize("spec", ALL)
def test_a_decoder_gives_a_vector_or_a_rejection_whatever_it_is_sent(spec):
    codec, random, size = CODECS.build(spec), np.random.default_rng(0), 700
    good = through(spec, normal(size))[0]

    def outcome(data):
        try:
            with np.errstate(all="ignore"):
                return codec.decode(Reader(data), size).shape
        except BadUpdate:
            return None

    assert outcome(good[:-1]) is outcome(good[:0]) is outcome(np.append(good, np.uint8(64))) is None
    for _ in range(300):
        changed = good.copy()
        changed[random.integers(min(len(good), random.choice([4, 10**6])), size=2)] = random.integers(256)
        noise = random.integers(256, size=random.integers(2 * len(good)), dtype=np.uint8)
        assert {outcome(changed), outcome(noise)} <= {None, (codec.decoded_size(size),)}


@pytest.mark.parametrize(
    ("spec", "value"), [*((spec, math.nan) for spec in CODECS.pieces), ("polyline", 1e9)]
)
def test_no_encoding_hides_that_training_diverged(spec, value):
    transfer, delta = transfer_of(100, codec=spec), torch.ones(100).index_fill(0, torch.tensor(5), value)
    with pytest.raises(Diverged):
        transfer.unpack(TASK, transfer.pack(TASK, delta, None, np.random.default_rng()))


def test_deflated_sums_come_back_and_cannot_grow_beyond_their_size():
    transfer, sums = transfer_of(3, codec="int8"), {"ranks": torch.arange(12).view(3, 4)}
    specs = {"ranks": TensorSpec("int64", (3, 4))}
    assert transfer.unpack_sums(transfer.pack_sums(sums), specs)["ranks"].equal(sums["ranks"])
    for bad in (
        transfer.pack_sums({"ranks": torch.zeros(10**6)}),
        {"packed": torch.ones(9, dtype=torch.uint8)},
    ):
        with pytest.raises(BadUpdate):
            transfer.unpack_sums(bad, specs)


@pytest.mark.parametrize("share", [0.001, 0.1, 0.9])
def test_the_largest_are_found_where_a_sample_misleads(share):
    size = 9 * SAMPLE
    for values in (normal(size).round(), np.where(np.arange(size) % 9, normal(size) / 99, normal(size))):
        order = np.argsort(-abs(values), kind="stable")[: (count := int(share * size))]
        assert np.array_equal(largest(values, count), np.sort(order[values[order] != 0]))
