"""Any PyTorch model, through real servers and `fedcore.join`."""

import pytest
import torch
from federation import WAIT, Vector, adding
from safetensors.torch import save_file, save_model
from torch import nn

import fedcore
from fedcore.aggregation import AGGREGATORS


def keep(model, task):
    pass


class Oddities(nn.Module):
    def __init__(self, seed):
        super().__init__()
        random = torch.Generator().manual_seed(seed)
        self.transposed = nn.Parameter(torch.randn(3, 5, generator=random).T)
        self.scalar = nn.Parameter(torch.randn((), generator=random))
        self.empty = nn.Parameter(torch.empty(0, 4))
        for dtype in (torch.float16, torch.bfloat16, torch.float64):
            self.register_parameter(
                str(dtype)[6:] + "s", nn.Parameter(torch.randn(7, generator=random).to(dtype))
            )
        self.register_buffer("count", torch.tensor(2**60 + seed))
        self.register_buffer("mask", torch.rand(2, 3, generator=random) > 0.5)
        self.register_buffer("bytes", torch.randint(255, (5,), generator=random, dtype=torch.uint8))
        self.register_buffer("attention", torch.full((3, 3), -torch.inf).triu(1 + seed))


def test_odd_tensors_keep_their_shapes_dtypes_and_values(fed):
    server = fed.serve_external(2, 2)
    first = fed.site(1, keep, Oddities(0))
    server.says("Site 1 joined")
    second = fed.site(2, keep, Oddities(1))
    finals = [first.result(WAIT).state_dict(), second.result(WAIT).state_dict()]
    server.ends()
    Oddities(2).load_state_dict(fed.model, strict=True)
    for state in (*finals, fed.model):
        torch.testing.assert_close(dict(state), dict(Oddities(0).state_dict()), atol=0, rtol=0)


MEANS = ("fair", "temporal", "ca2fl", "vote", "shares", "dual", "age", "stale-weight")


def normed():
    return nn.Sequential(nn.BatchNorm1d(2))


@pytest.mark.parametrize(
    ("aggregator", "mode"),
    [  # dvw needs the built-in loop, and the other means are meant for semi-async
        (name, mode)
        for name in sorted(AGGREGATORS.pieces.keys() - {"dvw"})
        for mode in ["sync", "semi-async"][name in MEANS : 1 if name in ("clusters", "fedamp") else 2]
    ],
)
def test_batchnorm_under_every_aggregator(fed, aggregator, mode):
    def batches(count):
        def body(model, task):
            for _ in range(count):
                model(torch.tensor([[4.0, 4.0], [6.0, 6.0]]))
            adding(1)(model, task)

        return body

    fed.serve_external(
        5, 1, "--aggregator", aggregator.replace("bulyan", "bulyan:f=0"), "--mode", mode, "--buffer=5"
    )
    fed.sites([batches(count) for count in (1, 2, 3, 4, 5)], [normed() for _ in range(5)])
    means = 5 * (1 - 0.9 ** torch.arange(1.0, 6))
    averaging = aggregator in ("fedavg", "iflf", "clusters", "fedamp", *MEANS)
    assert fed.model["0.num_batches_tracked"].dtype == torch.int64
    assert fed.model["0.num_batches_tracked"] == (5 if averaging else 3)
    assert fed.model["0.running_mean"][0] == pytest.approx(means.mean() if averaging else means[2])
    assert fed.model["0.weight"].tolist() == [2, 2]


def test_the_server_optimiser_never_touches_a_variance(fed):
    models = [normed(), normed()]
    for model in models:
        model[0].running_var.fill_(0.05)
    fed.serve_external(2, 3, "--server-step=adam:lr=1")
    fed.sites([lambda model, _: model[0].running_var.data.fill_(0.02) is None] * 2, models)
    assert fed.model["0.running_var"].tolist() == pytest.approx([0.02, 0.02])


@pytest.mark.parametrize("mode", ["async", "semi-async"])
def test_the_running_mean_converges_without_a_barrier(fed, mode):
    def body(model, task):
        for _ in range(5):
            model(5 + torch.randn(64, 2))

    fed.serve_external(3, 30, "--mode", mode)
    fed.sites([body] * 3, [normed() for _ in range(3)])
    assert fed.model["0.running_mean"].tolist() == pytest.approx([5, 5], abs=0.2)


def test_krum_does_not_see_batch_counters(fed):
    def site(step, counter):
        def body(model, task):
            adding(step)(model, task)
            model[0].num_batches_tracked += counter

        return body

    fed.serve_external(5, 1, "--aggregator=krum:f=1")
    steps = [(0.1, 10), (0.1, 1000), (0.1, 3000), (0.1, 9000), (-0.1, 1500)]
    fed.sites([site(*each) for each in steps], [normed() for _ in steps])
    assert fed.model["0.bias"].tolist() == pytest.approx([0.1, 0.1])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_travels_as_two_bytes_and_does_not_overflow(fed, dtype):
    fed.serve_external(4, 1)
    models = [Vector(50_000, -0.3, dtype) for _ in range(4)]
    fed.sites([lambda model, _: model.w.data.fill_(2) is None] * 4, models, [10_000] * 4)
    assert fed.model["w"].dtype == dtype
    assert (fed.model["w"] == 2).all()
    assert fed.summary["bytes_up"] == pytest.approx((4 + 1) * 100_000, rel=0.02)


def test_steps_too_small_for_bfloat16_add_up_on_the_server(fed):
    fed.serve_external(2, 20)
    fed.sites([adding(2**-7), keep], [Vector(1, 1.0, torch.bfloat16) for _ in range(2)], [1, 9])
    assert fed.model["w"].item() == 1 + 2 * 2**-7


def test_weights_are_matched_by_name_not_by_order(fed):
    def model(names):
        return nn.ModuleDict([(name, Vector()) for name in names])

    def body(model, task):
        model["a"].w.data.add_(1)

    fed.serve_external(2, 1)
    fed.sites([body, body], [model("ab"), model("ba")])
    assert (fed.model["a.w"].tolist(), fed.model["b.w"].tolist()) == ([1, 1, 1], [0, 0, 0])


class Lora(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.base = nn.Linear(500, 500, bias=False).requires_grad_(False)
        self.down, self.up = nn.Parameter(torch.zeros(2, 500)), nn.Parameter(torch.zeros(500, 2))


def test_frozen_weights_travel_once_and_only_to_a_site_that_lacks_them(fed):
    server = fed.serve_external(3, 10)
    first = fed.site(1, adding(1), Lora(0))
    server.says("Site 1 joined")
    finals = [first, fed.site(2, adding(1), Lora(0)), fed.site(3, adding(1), Lora(1))]
    for final in finals:
        assert torch.equal(final.result(WAIT).base.weight, Lora(0).base.weight)
    server.ends()
    assert torch.equal(fed.model["base.weight"], Lora(0).base.weight)
    assert (fed.model["up"] == 10).all()
    assert fed.summary["bytes_up"] == pytest.approx(1_000_000 + 31 * 8000, rel=0.02)
    assert fed.summary["bytes_down"] == pytest.approx(1_000_000 + 33 * 8000, rel=0.02)


def tied():
    model = nn.ModuleDict({"head": nn.Linear(100, 100, bias=False), "embed": nn.Embedding(100, 100)})
    model["head"].weight = model["embed"].weight
    return model


def test_tied_weights_travel_once_and_start_from_an_init_file(fed):
    start = tied()
    save_model(start, fed.folder / "init.safetensors")
    fed.serve_external(2, 2, "--init=init.safetensors")
    for final in fed.sites([adding(1)] * 2, [tied(), tied()]):
        assert final["head"].weight is final["embed"].weight
    tied().load_state_dict(fed.model, strict=True)
    for name in ("head.weight", "embed.weight"):
        torch.testing.assert_close(fed.model[name], start["head"].weight.detach() + 2)
    assert fed.summary["bytes_up"] == pytest.approx(4 * 40_000, rel=0.02)


def test_a_site_that_does_not_fit_the_init_file_is_told_how(fed):
    save_file({"w": torch.ones(4)}, fed.folder / "init.safetensors")
    fed.serve_external(1, 1, "--init=init.safetensors")
    with pytest.raises(fedcore.FedcoreError, match=r"'w' is \[3\], but \[4\] in the file"):
        fed.site(1, keep).result(WAIT)
    assert fed.sites([adding(1)], [Vector(4)])[0].w.tolist() == [2] * 4


def test_a_wrapped_model_joins_plain_ones(fed):
    fed.serve_external(2, 1)
    fed.sites([adding(1)] * 2, [nn.DataParallel(Vector()), Vector()])
    assert fed.model["w"].tolist() == [1, 1, 1]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
def test_a_cuda_site_joins_a_cpu_one(fed):
    fed.serve_external(2, 2)
    finals = fed.sites([adding(1), adding(3)], [Vector().cuda(), Vector()])
    assert finals[0].w.is_cuda
    assert finals[0].w.tolist() == finals[1].w.tolist() == [4, 4, 4]


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (Vector().requires_grad_(False), "nothing to train"),
        (Vector(dtype=torch.complex64), "complex64"),
        (nn.LazyLinear(3), "lazy layers"),
        ({"w": torch.ones(1)}, "takes a torch.nn.Module"),
    ],
    ids=["frozen", "complex", "lazy", "dict"],
)
def test_a_model_that_cannot_be_federated_says_why(model, cause, tmp_path):
    with pytest.raises(fedcore.FedcoreError, match=cause):
        fedcore.join(model, id=1, examples=1, certs=tmp_path)
