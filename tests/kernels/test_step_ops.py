"""The small ops of a decoder's step, each against a definition in fp64 that shares no code with it."""

import functools

import pytest
import torch
from support.kernels import DEVICE, generator, kernel
from torch.nn.functional import conv1d, rms_norm, silu

from floorline import ops, step_ops

pytestmark = pytest.mark.parametrize(
    "how", [kernel, functools.partial(ops.use, "reference")], ids=["kernel", "reference"]
)


def randn(seed, *shape, dtype=torch.bfloat16):
    return torch.randn(shape, generator=generator(seed), device=DEVICE).to(dtype)


def assert_rounded(got, exact):
    torch.testing.assert_close(got.double(), exact.double(), rtol=2**-8, atol=1e-5)


def rotated(x, angles):
    pairs = angles.shape[-1]
    turned = torch.complex(x[..., :pairs], x[..., pairs : 2 * pairs]) * (1j * angles[:, :, None].double()).exp()
    return torch.cat([turned.real, turned.imag, x[..., 2 * pairs :]], -1)


@pytest.mark.parametrize(("size", "pairs", "normed"), [(128, 64, False), (256, 32, True), (24, 5, True)])
def test_rope_rotates_and_writes_only_its_slots(how, size, pairs, normed):
    q, k, v = randn(0, 3, 2, 13, size).split([9, 2, 2], 2)
    angles, weights = randn(1, 3, 2, pairs, dtype=torch.float32), randn(2, 2, size)
    caches = torch.full((2, 3, 6, 2, size), torch.nan, dtype=torch.bfloat16, device=DEVICE)
    options = {"q_weight": weights[0], "k_weight": weights[1], "eps": 0.1, "weight_offset": 1.0} if normed else {}
    lengths = torch.tensor([4, 1, 7], dtype=torch.int32, device=DEVICE)  # the last two each lose a token
    with how():
        output, _ = step_ops.rope(
            q, k, angles.cos(), angles.sin(), v=v, k_cache=caches[0], v_cache=caches[1], seq_lens=lengths, **options
        )
    q, k = (
        rms_norm(x.double(), [size], weight.double() + 1, 0.1) if normed else x.double()
        for x, weight in zip((q, k), weights, strict=True)
    )
    assert_rounded(output, rotated(q, angles))
    rows, slots, tokens = [0, 0, 1, 2], [2, 3, 0, 5], [0, 1, 1, 0]
    assert_rounded(caches[0, rows, slots], rotated(k, angles)[rows, tokens])
    assert torch.equal(caches[1, rows, slots], v[rows, tokens])
    assert caches.isnan().sum() == caches.numel() - 2 * 4 * 2 * size


def test_rope_without_a_cache_shares_one_row_of_angles(how):
    q, k, angles = randn(0, 2, 3, 4, 16), randn(1, 2, 3, 1, 16), randn(2, 1, 3, 8, dtype=torch.float32)
    with how():
        results = step_ops.rope(q, k, angles.cos(), angles.sin())
    for got, x in zip(results, (q, k), strict=True):
        assert_rounded(got, rotated(x.double(), angles))


@pytest.mark.parametrize(
    ("heads", "size", "activation", "normed"),
    [(1, 2100, "silu", False), (5, 24, "sigmoid", False), (3, 128, "silu", True)],
)
def test_gated_in_place_on_a_packed_projection(how, heads, size, activation, normed):
    x, gate, weight = randn(0, 7, heads, size), randn(1, 7, heads, 2 * size)[..., size:], randn(2, size)
    exact = rms_norm(x.double(), [size], weight.double(), 0.1) if normed else x.double()
    with how():
        step_ops.gated(x, gate, activation, weight=weight if normed else None, eps=0.1, out=x)
    assert_rounded(x, exact * (silu if activation == "silu" else torch.sigmoid)(gate.double()))


@pytest.mark.parametrize("taps", [4, 3])
def test_short_conv_gives_the_same_however_the_tokens_arrive(how, taps):
    x, weight = randn(0, 2, 41, 100)[..., :72], randn(1, 72, taps)
    state = x.new_zeros(2, 72, taps)
    with how():
        output = torch.cat([step_ops.short_conv(part, weight, state) for part in x.split([2, 1, 37, 1], 1)], 1)
    exact = conv1d(x.double().mT, weight.double()[:, None], padding=taps - 1, groups=72)[..., :41]
    assert_rounded(output, silu(exact).mT)
    assert torch.equal(state, x[:, -taps:].mT)


def test_bad_input_is_named(how):
    x = randn(0, 2, 3, 4, 16)
    with how():
        with pytest.raises(ValueError, match="2 P <= D"):
            step_ops.rope(x, x, x[:, :, 0], x[:, :, 0])
        with pytest.raises(ValueError, match="v and v_cache go together"):
            step_ops.rope(x, x, x[:, :, 0, :8], x[:, :, 0, :8], v=x)
        with pytest.raises(ValueError, match="activation"):
            step_ops.gated(x[0], x[0], "gelu")
        with pytest.raises(ValueError, match="1 to 4 taps"):
            step_ops.short_conv(x[0], randn(1, 16, 5), randn(2, 3, 16, 5))


@pytest.mark.parametrize("alpha", [None, 1.702])
def test_expert_gemv_reads_only_the_chosen_experts(how, alpha):
    x, weight, bias = randn(0, 3, 1, 600).expand(-1, 2, -1), randn(1, 5, 600, 72) / 4, randn(2, 5, 72)
    ids = torch.tensor([[4, 0], [1, 4], [0, 1]], device=DEVICE)
    weight[2:4] = torch.nan
    with how():
        output = step_ops.expert_gemv(x, ids, weight, bias, alpha=alpha, limit=3.0)
    exact = torch.einsum("mjk,mjkn->mjn", x.double(), weight[ids].double()) + bias[ids]
    if alpha:
        gate, up = exact.unflatten(2, (-1, 2)).clamp(max=3).unbind(3)
        exact = silu(alpha * gate) / alpha * (up.clamp(min=-3) + 1)
    torch.testing.assert_close(output.double(), exact, rtol=2**-8, atol=1e-4)


@pytest.mark.parametrize(("size", "pairs", "normed"), [(128, 64, False), (24, 5, True)])
def test_rope_int8_leaves_the_cache_that_rope_and_append_do(how, size, pairs, normed):
    # The sequences open a block, fill one, reopen one whose staged tokens are gone, and find no room.
    caches = [ops.Int8KVCache(4, 192, 2, size, device=DEVICE) for _ in range(2)]
    for cache in caches:
        cache.append(*randn(0, 2, 4, 192, 2, size), torch.tensor([0, 62, 190, 191], device=DEVICE))
        cache.rollback(torch.tensor([0, 0, 100, 0], device=DEVICE))
    norms = {"q_weight": randn(1, size), "k_weight": randn(2, size), "weight_offset": 1.0} if normed else {}
    for step in range(3):
        (q, k, v), angles = randn(step, 4, 1, 22, size).split([18, 2, 2], 2), randn(step, 4, 1, pairs)
        v[0, 0, 0, :2] = torch.tensor([torch.nan, torch.inf])
        with how():
            output = step_ops.rope_int8(q, k, angles.cos(), angles.sin(), v=v, cache=caches[0], **norms)
            wanted, k = step_ops.rope(q, k, angles.cos(), angles.sin(), **norms)
        caches[1].append(k, v)
        torch.testing.assert_close(output, wanted, rtol=2**-7, atol=1e-5)
    torch.testing.assert_close(*map(vars, caches), rtol=0, atol=0, equal_nan=True)
    assert caches[0].seq_lens.tolist() == [3, 65, 93, 192] and caches[0].dropped.tolist() == [0, 0, 0, 2]
