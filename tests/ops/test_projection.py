import random

import pytest
import torch

from d2f_ext.ops import projection
from tests.support.accuracy import assert_within_twice_pytorch
from tests.support.backends import GPU, OTHER_PRODUCTS, on

on_hopper = on(GPU, OTHER_PRODUCTS)


def settled(device, dtype, *shape):
    tensor = torch.randn(shape).to(device, dtype)
    if device.type == "cuda":
        torch.cuda.synchronize()
    return tensor


def check(x, weight, bias):
    exact = x.double() @ weight.double().T + (0 if bias is None else bias.double())
    plain = torch.nn.functional.linear(x, weight, bias)
    assert_within_twice_pytorch(projection.linear(x, weight, bias), plain, exact)


@on_hopper
@pytest.mark.parametrize("seed", range(12))
def test_random_shapes(seed, device):
    rng = random.Random(seed)
    tokens, dtype = (
        rng.choice([1, 9, 64, 65, 128, 129]),
        rng.choice([torch.bfloat16, torch.float16]),
    )
    inputs, outputs = rng.choice([8, 96, 200, 1096, 100]), rng.choice([8, 40, 328, 131])
    x = settled(device, dtype, tokens, inputs + 8)[:, 8:]
    bias = settled(device, dtype, outputs) if seed % 2 else None
    check(x, settled(device, dtype, outputs, inputs), bias)


@on_hopper
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("tokens", [3, 70])
@pytest.mark.parametrize("plan", [(8, 1), (112, 5), (168, 1), (232, 2), (288, 1)])
def test_every_kernel_variant(plan, tokens, dtype, device, monkeypatch):
    monkeypatch.setattr(projection, "plan_launch", lambda *_: plan)
    monkeypatch.setattr(projection, "WIDE_COLUMNS", 0)
    outputs = plan[0] + 16
    check(
        *(settled(device, dtype, *shape) for shape in ((tokens, 456), (outputs, 456), (outputs,)))
    )


@on(["cpu"], GPU, OTHER_PRODUCTS)
@pytest.mark.parametrize("rank", [8, 96, 1024])
def test_adding_in_place_beside_the_input(rank, device):
    whole, weight = (settled(device, torch.bfloat16, *x) for x in ((20, 72 + rank), (72, rank)))
    out, x = whole.split([72, rank], dim=1)
    plain, exact = out.addmm(x, weight.T), out.double() + x.double() @ weight.double().T
    before = x.clone()
    assert_within_twice_pytorch(projection.add_linear(out, x, weight), plain, exact)
    assert torch.equal(x, before)


def test_float32_on_the_cpu():
    x, weight = torch.randn(5, 512), torch.randn(600, 512)
    bias = torch.randn(600)
    expected = (x.double() @ weight.double().T + bias).float()
    torch.testing.assert_close(projection.linear(x, weight, bias), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    "shape",
    [(4704, 3584), (3616, 3584), (37888, 3584), (3584, 18944), (12384, 4096), (4096, 12288)],
)
def test_the_published_shapes_fill_an_h100_in_one_wave(shape):
    columns, splits = projection.plan_launch(*shape, 132)
    assert 124 <= -(-shape[0] // columns) * splits <= 132
