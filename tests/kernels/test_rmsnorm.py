import dataclasses
import math
import random

import pytest
import torch
import torch.nn.functional as F
from support.examples.rmsnorm import FUSED_NORM, NORM
from support.kernels import DEVICE, faults, generator, inputs_of, kernel

from floorline import ops
from floorline.hardware.device import H100
from floorline.kernels.rmsnorm import plan, reference
from floorline.kernels.runtime.plan_choice import device_info
from floorline.measure.compare import same_bits

BOTH = pytest.mark.parametrize("running", [lambda: ops.use("reference"), kernel], ids=["reference", "kernel"])


def normal(*shape, dtype=torch.bfloat16, seed=0):
    return torch.randn(shape, generator=generator(seed), device=DEVICE).to(dtype)


def in_fp64(x, weight, eps=1e-5):
    return F.rms_norm(x.double(), weight.shape, weight.double(), eps)


@BOTH
def test_a_row_worked_by_hand(running):
    x, residual, weight = torch.tensor([[1.0, 3, 0, 0], [2, 1, 0, 0], [1, -2, 5, 5]], device=DEVICE)
    with running():
        result, summed = ops.rmsnorm(x, weight, 18.75, residual=residual, return_residual=True)
    assert summed.tolist() == [3, 4, 0, 0]
    assert result.tolist() == pytest.approx([0.6, -1.6, 0, 0])  # the mean square is 6.25


@pytest.mark.parametrize("seed", range(12))
def test_any_width_dtype_and_plan(seed):
    pick = random.Random(seed).choice
    rows, width = pick([1, 5, 37]), [1, 3, 100, 128, 1000, 4096, 4097, 5120, 7168, 16384, 16385, 40000][seed]
    x = normal(rows, width, dtype=pick([torch.bfloat16, torch.float16, torch.float32]), seed=seed) * pick(
        [0.003, 1, 300]
    )
    weight, residual = normal(width, dtype=pick([x.dtype, torch.float32])), pick([None, x.flip(0, 1) / 2])
    chosen = pick(plan.candidates(plan.Problem(rows, width, x.itemsize, residual is not None), H100))
    with kernel(dataclasses.replace(chosen, pdl=device_info(DEVICE).sm >= (9, 0))):
        got = ops.rmsnorm(x, weight, residual=residual)
    wanted = in_fp64(x if residual is None else x.double() + residual.double(), weight)
    # One rounding of the result, and no more.
    torch.testing.assert_close(got.double(), wanted, rtol=0.51 * torch.finfo(x.dtype).eps + 1e-6, atol=1e-7)


@BOTH
@pytest.mark.parametrize("width", [300, 20000])
def test_in_place_as_servers_call_it(running, width):
    x, residual, weight = normal(4, width), normal(4, width, seed=1), normal(width, seed=2)
    with running():
        wanted = ops.rmsnorm(x, weight, residual=residual, return_residual=True)
        assert same_bits(wanted[1], x + residual)
        ops.rmsnorm(x, weight, residual=residual, return_residual=True, out=(x, residual))
    assert same_bits(x, wanted[0])
    assert same_bits(residual, wanted[1])


@pytest.mark.parametrize(
    "view",
    [
        lambda t: t[:, 1:3].flatten(1, 2),
        lambda t: t[:, :, 0].transpose(0, 1),
        lambda t: t[:, :1, :2],
        lambda t: t[:1, 0, 0].expand(7, 64),
        lambda t: t[0, 0, 0],
        lambda t: t[:0],
        lambda t: t[..., :0],
    ],
    ids=["heads-of-a-projection", "transposed", "unit-axis", "broadcast", "one-row", "no-rows", "no-columns"],
)
def test_views_are_read_in_place(view):
    x = view(normal(5, 4, 3, 64))
    weight = normal(x.shape[-1])
    with kernel():
        got = ops.rmsnorm(x, weight)
    assert got.shape == x.shape
    assert got.is_contiguous()
    assert not faults(NORM, got, reference.rmsnorm(hidden_states=x, weight=weight))


@BOTH
def test_bad_values_stay_in_their_row_and_column(running):
    x, weight = normal(4, 64), normal(64)
    x[0], x[1, 5], weight[7] = 0, math.nan, math.inf
    with running():
        got = ops.rmsnorm(x, weight)
    others = [column for column in range(64) if column != 7]
    assert not got[0, others].any()
    assert got[1].isnan().all()
    assert got[2:, others].isfinite().all()


@pytest.mark.gpu
def test_a_tensor_past_2_to_the_31_elements():
    x, weight = torch.empty(2**19 + 3, 4096, dtype=torch.bfloat16, device=DEVICE).normal_(), normal(4096)
    wanted = in_fp64(x[-8:], weight)
    assert not faults(NORM, ops.rmsnorm(x, weight, out=x)[-8:], wanted)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, w: ops.rmsnorm(x, w, -1e-5), "eps: must not be negative"),
        (lambda x, w: ops.rmsnorm(x, w, x), "eps: must be a Python number"),
        (lambda x, w: ops.rmsnorm(x, w, [1e-5]), "eps: must be a Python number"),
        (lambda x, w: ops.rmsnorm(x, w, return_residual=True), "residual: is None"),
        (lambda x, w: ops.rmsnorm(x, w, out=(None, x.clone())), r"out\[1\]: this call has no such output"),
        (lambda x, w: ops.rmsnorm(x[:, :2, :2], w), "x: rows must be reachable with two strides"),
        (lambda x, w: ops.rmsnorm(x[0, 0, 0, 0], w), r"x: shape must be \[D\]"),
        (lambda x, w: ops.rmsnorm(x[0], w, out=x[0].transpose(0, 1)), r"out\[0\]: shares memory with x"),
        (lambda x, w: ops.rmsnorm(x.to_sparse(), w), "x: must be a dense torch.Tensor"),
    ],
)
def test_bad_calls(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(normal(3, 3, 3, 8), normal(8))


def test_the_check_rejects_plausible_wrong_kernels():
    inputs = inputs_of(FUSED_NORM, batch_size=8)
    x, weight, right = (
        inputs["hidden_states"].float() + inputs["residual"],
        inputs["weight"],
        reference.rmsnorm(**inputs),
    )
    last_row_unwritten = right.clone()
    last_row_unwritten[-1] = 0
    mistakes = {
        "no residual": in_fp64(inputs["hidden_states"], weight),
        "mean subtracted": F.layer_norm(x, weight.shape, weight.float()),
        "tail block left out of the sum": x * torch.rsqrt(x[:, :-128].square().sum(-1, keepdim=True) / 4096) * weight,
        "last row unwritten": last_row_unwritten,
    }
    assert not faults(FUSED_NORM, right.bfloat16(), right)
    for name, wrong in mistakes.items():
        assert faults(FUSED_NORM, wrong.bfloat16(), right), name


@BOTH
def test_the_weight_s_offset_is_added_in_fp32(running):
    x, weight = normal(3, 200, dtype=torch.float32), normal(200) / 512  # 1 + weight would round in bf16
    with running():
        got = ops.rmsnorm(x, weight, weight_offset=1.0)
    torch.testing.assert_close(got, in_fp64(x, weight.double() + 1).float())
