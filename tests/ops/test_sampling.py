import random

import numpy as np
import pytest
import torch
from scipy.stats import chisquare

from d2f_ext import ops
from d2f_ext.ops import reference
from d2f_ext.ops.logits import draw_seed
from tests.support.backends import GPU, SHIM, on, on_each_device, on_every_build, on_real_devices
from tests.support.logits import random_filters, random_logits

on_each_path = on(["cpu", "reference"], SHIM, GPU)


def generator(device, seed=0):
    return torch.Generator(device).manual_seed(seed)


def check_random_sampling(seed, device):
    rng = random.Random(seed)
    logits, filters = random_logits(rng, (2, 3), device), random_filters(rng)
    temperature = rng.choice([0.05, 0.7, 1.0, 3.0])
    tokens = ops.sample_categorical(
        logits, temperature=temperature, generator=generator(device, seed), **filters
    )
    key = draw_seed(device, generator(device, seed)).cpu()
    settings = temperature, filters["top_k"] or 0, filters["top_p"] or 1
    assert torch.equal(
        tokens.cpu().flatten(), reference.sample(logits.cpu().flatten(0, 1), key, *settings)
    )


@on_every_build
@pytest.mark.parametrize("seed", range(32))
def test_draws_the_same_tokens_as_float64_pytorch(seed, device):
    check_random_sampling(seed, device)


@pytest.mark.parametrize(
    ("key", "counter", "expected"),
    [  # the known answers published with Random123
        (0, [0, 0], [0xE169C58D_6627E8D5, 0x9B00DBD8_BC57AC4C]),
        (2**64 - 1, [2**64 - 1] * 2, [0x41C83B0E_408F276D, 0x6D5451FD_A20BC7C6]),
        (
            0x299F31D0_A4093822,
            [0x85A308D3_243F6A88, 0x03707344_13198A2E],
            [0x94FDCCEB_D16CFE09, 0x24126EA1_5001E420],
        ),
    ],
)
def test_philox(key, counter, expected):
    assert reference.philox(key, np.array([counter], dtype=np.uint64)).tolist() == [expected]


@on_each_device
@pytest.mark.parametrize(
    ("settings", "support"),
    [({}, 11), ({"temperature": 0.6, "top_k": 5}, 5), ({"temperature": 2.0, "top_p": 0.5}, 4)],
)
def test_four_different_rows_each_pass_chi_square(settings, support, backend, device):
    draws = 250 if "shim" in backend else 50_000
    ranks = torch.stack([torch.randperm(11) for _ in range(4)])
    logits = -0.25 * ranks
    tokens = ops.sample_categorical(logits.to(device).expand(draws, 4, 11), **settings).cpu()
    for row in range(4):
        kept = ranks[row] < support
        expected = (logits[row, kept].double() / settings.get("temperature", 1)).softmax(-1) * draws
        counts = tokens[:, row].bincount(minlength=11)
        assert not counts[~kept].any()
        assert chisquare(counts[kept], expected).pvalue > 1e-3


@on_real_devices
def test_rare_classes_keep_their_mass(device):
    """An exact sampler counts Poisson(16) here, and float32 Gumbel-max Poisson(1.19)."""
    probabilities = torch.full((2**16,), 2.0**-26, dtype=torch.float64)
    probabilities[0] = 1 - probabilities[1:].sum()
    tokens = ops.sample_categorical(probabilities.log().float().to(device).expand(2**14, -1))
    assert 5 < tokens.count_nonzero() < 32


@on_each_device
def test_resolves_probabilities_that_float32_cannot(device):
    """A class of mass 2^-40 is hit when it is put exactly where the uniform falls."""
    uniform = reference.uniforms(draw_seed(device, generator(device)).cpu(), 1)[0, 0]
    for shift, token in ((-(2.0**-39), 2), (0, 1), (2.0**-39, 0)):
        first = uniform - 2.0**-41 + shift
        logits = torch.tensor([first, 2.0**-40, 1 - first - 2.0**-40], dtype=torch.float64).log()
        assert ops.sample_categorical(logits.to(device), generator=generator(device)) == token


@on_every_build
@pytest.mark.parametrize("temperature", [1.0, 0.37])
def test_float32_never_decides_a_close_call(temperature, backend, device):
    """Each row's uniform falls as near as float32 logits allow to the end of a token's share."""
    rows = 260 if "shim" in backend else 4000
    key = draw_seed(device, generator(device)).cpu()
    uniform = reference.uniforms(key, rows)[:, 0]
    logits = temperature * (torch.randn(rows, 600) + 30 * torch.randn(rows, 1)).clamp(-30, 60)
    weights = (logits.double() / temperature).exp()
    logits[:, :300] += (
        temperature
        * (weights[:, 300:].sum(1) / weights[:, :300].sum(1) * uniform / (1 - uniform)).log()[
            :, None
        ]
    )
    tokens = ops.sample_categorical(
        logits.to(device), temperature=temperature, generator=generator(device)
    )
    assert torch.equal(tokens.cpu(), reference.sample(logits, key, temperature, 0, 1))


@on_real_devices
def test_follows_torchs_generators(device):
    logits = torch.zeros(64, 1000, device=device)
    torch.manual_seed(5)
    first, second = ops.sample_categorical(logits), ops.sample_categorical(logits)
    torch.manual_seed(5)
    ops.sample_categorical(logits, generator=generator(device))
    assert torch.equal(ops.sample_categorical(logits), first)
    assert not torch.equal(first, second)
    assert first.dtype == torch.int64


@on_each_path
@pytest.mark.parametrize(
    ("logits", "settings", "allowed"),
    [
        ([1.0, 3.0, 3.0], {"temperature": 0}, {1}),
        ([1.0, 3.0, 2.9], {"temperature": 1e-300}, {1}),
        ([1.0, -torch.inf, 2.0], {"temperature": 1e300}, {0, 2}),
        ([3e38, -3e38, 3e38], {}, {0, 2}),
        ([-5000.0, -5000.0, -6000.0], {}, {0, 1}),
        ([0.0, -0.0, 0.0, 0.0], {"top_p": 0.6}, {0, 1, 2}),
        ([0.0, -0.0, 1.0, -1.0], {"top_k": 2}, {0, 1, 2}),
        ([0.0, 0.0], {"top_k": 10**12}, {0, 1}),
        ([0.0, 0.1], {"top_p": 1e-9}, {1}),
        ([7.0], {"top_p": 0.5, "top_k": 1}, {0}),
    ],
)
def test_edge_cases(logits, settings, allowed, device):
    tokens = ops.sample_categorical(torch.tensor(logits, device=device).expand(40, -1), **settings)
    assert set(tokens.tolist()) == allowed


@on_each_path
@pytest.mark.parametrize("settings", [{}, {"temperature": 0}, {"top_k": 3}, {"top_p": 0.5}])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_rows_that_are_no_distribution_raise(settings, dtype, device):
    for columns, value in ((4321, torch.nan), (0, torch.inf), (slice(None), -torch.inf)):
        logits = torch.randn(2, 5001).to(device, dtype)
        logits[1, columns] = value
        with pytest.raises(ValueError, match="NaN"):
            ops.sample_categorical(logits, **settings)


@on_each_device
@pytest.mark.parametrize("temperature", [0, 0.001])
def test_many_rows_that_need_their_maximum(temperature, device):
    logits = torch.randn(260, 333)
    logits[torch.arange(260), torch.arange(260) + 70] = 9
    tokens = ops.sample_categorical(logits.to(device), temperature=temperature)
    assert tokens.tolist() == list(range(70, 330))


@on_each_device
def test_shapes(device):
    for shape in [(5,), (0, 5), (2, 0, 5), (2, 1, 3, 5)]:
        assert ops.sample_categorical(torch.zeros(shape, device=device)).shape == shape[:-1]
    columns = 50 * torch.eye(5, device=device)[:, [3, 1]]
    assert ops.sample_categorical(columns.T).tolist() == [3, 1]


@on_each_device
def test_offsets_past_32_bits(device):
    storage = torch.empty(2**32 + 64, dtype=torch.bfloat16, device=device)
    logits = storage.as_strided((3, 50), (2**31, 1))
    logits.copy_(90 * torch.eye(50)[[7, 21, 49]])
    assert ops.sample_categorical(logits).tolist() == [7, 21, 49]
    masks = torch.zeros(3, dtype=torch.int64, device=device)
    assert ops.commit(logits, masks, mask_token_id=0).tokens.tolist() == [7, 21, 49]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"logits": torch.zeros(2, 3).long()}, "dtype"),
        ({"logits": torch.zeros(2, 0)}, "vocabulary"),
        ({"logits": torch.zeros(())}, "dimension"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": float("nan")}, "temperature"),
        ({"temperature": float("inf")}, "temperature"),
        ({"top_k": 0}, "top_k"),
        ({"top_p": 0.0}, "top_p"),
        ({"top_p": 1.5}, "top_p"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ops.sample_categorical(**{"logits": torch.zeros(2, 3), **change})
