"""Every op with a softmax, on scores of any size that fp32 holds. Neighbourhood attention's are in its own file."""

import dataclasses
import functools
import math

import pytest
import torch
import triton
import triton.language as tl
from support.kernels import DEVICE, fenced, generator, kernel, scores_of_any_size

from floorline import ops
from floorline.kernels.attention.plan import Plan as AttentionPlan
from floorline.kernels.gqa_decode.plan import Plan as GqaPlan
from floorline.kernels.parts.softmax import update_raw_max
from floorline.kernels.qsa_sparse_gqa_decode.plan import Plan as QsaPlan
from floorline.kernels.runtime.plan_choice import device_info
from floorline.kernels.runtime.planned_call import record_calls
from floorline.kernels.sparse_mla.plan import Plan as MlaPlan

# NumPy remarks on the exponentials that overflow in the interpreter, and are then not used.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
ON_HOPPER = device_info(DEVICE).sm == (9, 0)
ROWS, KEYS = 64, 660  # no plan's splits of these keys are equal
STEP = 64 if DEVICE.type == "cuda" else 256  # of a portable decode kernel; the interpreter's time goes by steps
# A dtype, a scale, and the size of the keys, which gives fp16 its largest products.
BF16 = [(torch.bfloat16, 0.125, 1.0), (torch.bfloat16, 1e20, 1.0)]
BOTH = [*BF16, (torch.float16, 1.0, 3e4), (torch.float16, 1e10, 1.0)]


def each_plan(**plans):
    usable = {name: plan for name, plan in plans.items() if ON_HOPPER or plan.implementation == "triton"}
    return pytest.mark.parametrize("plan", [None, *usable.values()], ids=["reference", *usable])


def pinned(plan):
    return kernel(plan) if plan else ops.use("reference")


def assert_softmax(got, q, k, v, scale):
    """Compare `got`, an output and perhaps an lse, with fp64. q is [rows, size], and k and v [keys, size]."""
    scores = q.double() @ k.double().T * scale
    wanted = scores.softmax(1) @ v.double()
    error = (got[0].reshape(wanted.shape) - wanted).norm(dim=1) / wanted.norm(dim=1)
    assert (error < 1e-2).all(), f"wrong where the largest score is {scores.amax(1)[~(error < 1e-2)].tolist()}"
    for lse in got[1:]:
        torch.testing.assert_close(lse.flatten().double(), scores.logsumexp(1), atol=1e-3, rtol=1e-6)


@triton.jit
def fused_softmax_kernel(scores, scales, probs, ROWS: tl.constexpr, STEPS: tl.constexpr):
    """Take a key a step. In fp64 the product is exact, as it is in the GPU's FMA and not in the interpreter's."""
    row, step = tl.arange(0, ROWS), tl.arange(0, STEPS)[None, :]
    raw_max, scale = tl.full([ROWS], -3.4028234e38, tl.float32), tl.load(scales + row)
    so_far = tl.zeros([ROWS, STEPS], tl.float32)
    for i in range(STEPS):
        score = tl.load(scores + row * STEPS + i)
        raw_max, row_scale, shift, alpha = update_raw_max(raw_max, score, scale, 3.0)
        fused = score.to(tl.float64) * row_scale.to(tl.float64) - shift.to(tl.float64)
        prob = tl.exp2(fused.to(tl.float32)).to(tl.float16)
        so_far = tl.where(step == i, prob.to(tl.float32)[:, None], so_far * alpha[:, None])
    tl.store(probs + row[:, None] * STEPS + step, so_far)


@pytest.mark.parametrize("spread", [0, 2**-23, 2**-16, 1], ids=["equal", "ulps", "close", "far"])
def test_a_fused_scale_is_as_good_as_one_ulp_of_the_scores(spread):
    def uniform(low, high, *shape):
        return torch.rand(shape, generator=draws, device=DEVICE) * (high - low) + low

    draws, rows, steps = generator(), 4096, 8
    scales = uniform(-99, 99, rows).exp2()
    scaled = torch.cat([uniform(20, 34, rows // 2), uniform(-10, 200, rows // 2)])  # half where the row's scale changes
    sizes = (scaled - scales.log2()).clamp(max=125).exp2() * uniform(-1, 1, rows).sign()
    scores = sizes[:, None] * (1 + spread * uniform(-3, 3, rows, steps))
    scores[::3, :2] = -math.inf
    probs = torch.empty_like(scores)
    fused_softmax_kernel[(1,)](scores, scales, probs, rows, steps)
    got, exact = probs / probs.sum(1, keepdim=True), scores.double() * scales[:, None]
    below = exact - exact.amax(1, keepdim=True)
    # Each prob lies between those that it would have if the other scores were one ulp higher, and one lower.
    slack = (exact.amax(1, keepdim=True).abs() * 2**-23)[:, :, None] * (exact[:, :, None] != exact[:, None, :])
    gaps = (below[:, None, :] - below[:, :, None]).nan_to_num(0, math.inf, -math.inf)
    low, high = (1 / (gaps + sign * slack).exp2().sum(2) for sign in (1, -1))
    assert ((got > low - 5e-3) & (got < high + 5e-3)).all()


every_attention_plan = each_plan(
    portable=AttentionPlan("portable", 64, 64, 2, 1),
    portable_split=AttentionPlan("portable", 64, 64, 2, 4),
    resident=AttentionPlan("resident", 64, 128, 2, 2),
    split=AttentionPlan("split", 64, 128, 2, 4),
    streaming=AttentionPlan("streaming", 128, 128, 2, 1),
    streaming_split=AttentionPlan("streaming", 128, 128, 2, 3),
)


def attend(plan, q, k, v, scale):
    k, v = (t[-100:] if plan and plan.kernel == "resident" else t for t in (k, v))
    with pinned(plan):
        got = ops.attention(*(t[None, :, None] for t in (q, k, v)), scale=scale, return_lse=True)
    assert_softmax(got, q, k, v, scale)


@every_attention_plan
def test_attention(plan):
    for dtype, scale, gain in BOTH:
        attend(plan, *scores_of_any_size(ROWS, KEYS, 64, dtype, scale, gain), scale)


@every_attention_plan
def test_attention_to_equal_huge_keys_gives_the_mean(plan):
    """Sums of 10000^2 get rounded, and a CPU's BLAS does that differently from one key to the next."""
    for dtype, fill in ((torch.bfloat16, 30000), (torch.float16, 10000 if DEVICE.type == "cuda" else 9984)):
        q, k, v = scores_of_any_size(ROWS, KEYS, 64, dtype)
        q.fill_(fill)[::2] *= -1
        attend(plan, q, k.fill_(fill), v, 0.125)


every_gqa_plan = each_plan(
    portable=GqaPlan("triton", STEP, 4, 2, programs=1),
    portable_split=GqaPlan("triton", STEP, 4, 2, programs=16),
    streaming=GqaPlan("hopper", 16, 4, 2, programs=1),
    streaming_split=GqaPlan("hopper", 16, 4, 2, programs=24),
    direct_split=GqaPlan("hopper", 16, 4, 1, programs=24),
)


@every_gqa_plan
def test_gqa_decode(plan):
    for dtype, scale, gain in BOTH[1:3]:
        q, k, v = scores_of_any_size(ROWS, KEYS, 64, dtype, scale, gain)
        caches = (t[None, :, None].repeat(8, 1, 1, 1) for t in (k, v))
        with pinned(plan):
            got = ops.gqa_decode(q.view(8, -1, 64), *caches, sm_scale=scale, return_lse=True)
        assert_softmax(got, q, k, v, scale)


@every_gqa_plan
def test_a_huge_sink_takes_all_or_nothing(plan):
    q, k, v = scores_of_any_size(8, KEYS, 64, torch.bfloat16)
    sink = torch.tensor([3e9, 7e9, 1e13, 2e38, -3e9, -7e9, -1e13, -2e38], device=DEVICE)
    caches, lengths = (t[None, :, None].repeat(2, 1, 1, 1) for t in (k, v)), torch.tensor([KEYS, 0], device=DEVICE)
    with pinned(plan):
        out, lse = ops.gqa_decode(q.zero_().repeat(2, 1, 1), *caches, lengths, sink=sink, return_lse=True)
    assert_softmax((out[0, 4:], lse[0, 4:]), q[4:], k, v, 1.0)
    assert not out[0, :4].any() and not out[1].any()
    torch.testing.assert_close((lse[0, :4], lse[1]), (sink[:4], sink))


def test_splits_of_an_odd_head_size_stay_in_their_workspace():
    q, k, v = scores_of_any_size(5, KEYS, 5, torch.bfloat16)
    call = functools.partial(ops.gqa_decode, q[None], k[None, :, None], v[None, :, None], sm_scale=1.0)
    with kernel(GqaPlan("triton", STEP, 4, 2, programs=3)):
        workspace, intact = fenced(q.new_zeros(record_calls(call, dry=True)[0].workspace_bytes, dtype=torch.uint8))
        assert_softmax((call(workspace=workspace),), q, k, v, 1.0)
    assert len(workspace) and intact()


@each_plan(
    portable=QsaPlan("triton", STEP, 2, 1),
    portable_split=QsaPlan("triton", STEP, 2, 8),
    hopper=QsaPlan("hopper", 32, 3, 1),
    hopper_split=QsaPlan("hopper", 32, 2, 16),
)
def test_qsa_sparse_gqa_decode(plan):
    blocks = torch.arange(KEYS // 4, device=DEVICE)[None]
    lists = (blocks, blocks, torch.tensor([KEYS], device=DEVICE))
    for dtype, scale, gain in BOTH[1:3]:
        q, k, v = scores_of_any_size(ROWS, KEYS, 64, dtype, scale, gain)
        with pinned(plan):
            got = ops.qsa_sparse_gqa_decode(q[None], k.view(-1, 4, 1, 64), v.view(-1, 4, 1, 64), *lists, scale)
        assert_softmax((got,), q, k, v, scale)


PORTABLE_MLA = MlaPlan("triton", 16, 32, 1) if DEVICE.type == "cuda" else MlaPlan("triton", 64, 64, 1)
HOPPER_MLA = MlaPlan("hopper", 64, 64, 1, 4)


def mla_inputs(scale):
    """The first 32 channels, which share a cache's scale, are the key's, and the others the value's."""
    q, kv, v = scores_of_any_size(ROWS, 200, 512, torch.bfloat16, scale)
    kv[:, 32:] = v[:, 32:]
    return q, kv, torch.arange(200, dtype=torch.int32, device=DEVICE)[None]


@each_plan(portable=PORTABLE_MLA, hopper=HOPPER_MLA)
def test_sparse_mla_prefill(plan):
    for _, scale, _ in BF16:
        q, kv, indices = mla_inputs(scale)
        with pinned(plan):
            got = ops.sparse_mla_prefill(q[None], kv, indices, sm_scale=scale, return_lse=True)
        assert_softmax(got, q, kv, kv, scale)


@each_plan(
    portable_split=dataclasses.replace(PORTABLE_MLA, splits=3),
    hopper=HOPPER_MLA,
    hopper_split=dataclasses.replace(HOPPER_MLA, splits=3),
    hopper_persistent=dataclasses.replace(HOPPER_MLA, persistent=True),
)
def test_mixed_mla_decode(plan):
    for _, scale, _ in BF16:
        q, kv, indices = mla_inputs(scale)
        caches = ops.pack_mla_kv(kv[None, :40], "fp8"), ops.pack_mla_kv(kv[None, 40:], "fp4")
        kv = torch.cat([ops.unpack_mla_kv(cache)[0] for cache in caches])
        with pinned(plan):
            got = ops.mixed_mla_decode(q[None], *caches, indices, indices, sm_scale=scale, return_lse=True)
        assert_softmax(got, q, kv, kv, scale)
