# mypy: allow-untyped-defs
"""The new key goes to its row of the ring of staged tokens, and is read back from there while the older rows arrive.

The block is then quantised as `kv_cache` does it, whose second launch moves the lengths.
"""

import torch
import triton
import triton.language as tl

from floorline.kernels.kv_cache import plan as kv_plan
from floorline.kernels.kv_cache import portable as kv_cache
from floorline.kernels.kv_int8.quant_math import dequantize, finite_abs, quantize, scale_from_amax
from floorline.kernels.parts.dependent_launch import overlap_launches
from floorline.kernels.planning import ceil_div
from floorline.kernels.rope.portable import columns, leading_strides, rotate
from floorline.kernels.rope_int8.plan import Args, Plan, Problem
from floorline.kernels.runtime.launch import Launch

BLOCK, STAGED = tl.constexpr(kv_plan.BLOCK), tl.constexpr(kv_plan.STAGED)


@triton.jit(do_not_specialize=["capacity"], do_not_specialize_on_alignment=["seq_lens", "staged_from"])
def rope_int8_kernel(
    q, k, v, cos, sin, q_weight, k_weight, output, k_codes, v_codes, k_scale, v_scale, k_staged, v_staged, seq_lens,
    staged_from, q_strides, k_strides, v_strides, cos_strides, sin_strides, capacity, eps, offset,
    Q_HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HEADS: tl.constexpr, SIZE: tl.constexpr, PAIRS: tl.constexpr,
    FLOAT_MAX: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    CHANNELS: tl.constexpr = KV_HEADS * SIZE
    sequence, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    cos, sin = cos + sequence * cos_strides[0], sin + sequence * sin_strides[0]
    overlap_launches(PDL)
    if part >= 2 * KV_HEADS:
        heads = ((part - 2 * KV_HEADS) * HEADS + tl.arange(0, HEADS)[:, None]).to(tl.int64)
        source, target = (
            q + sequence * q_strides[0] + heads * q_strides[2],
            output + (sequence * Q_HEADS + heads) * SIZE,
        )
        rotate(source, target, heads < Q_HEADS, heads < Q_HEADS, cos, sin, q_weight, eps, offset, SIZE, PAIRS)
        return
    length, first_staged = tl.maximum(tl.load(seq_lens + sequence), 0), tl.load(staged_from + sequence)
    if length >= capacity:  # the second launch counts it as dropped
        return

    head, is_key, first = (part // 2).to(tl.int64), part % 2 == 0, length // BLOCK * BLOCK
    staged = (k_staged if is_key else v_staged) + sequence * (STAGED * CHANNELS) + head * SIZE
    codes = (k_codes if is_key else v_codes) + (sequence * capacity + first) * CHANNELS + head * SIZE
    scales = (k_scale if is_key else v_scale) + (sequence * capacity + first) // BLOCK * CHANNELS + head * SIZE
    row, channel = tl.arange(0, BLOCK)[:, None], columns(SIZE)
    position, valid = first + row, channel < SIZE
    ring = staged + position % STAGED * CHANNELS + channel
    values = tl.load(ring, (position < length) & valid, 0.0)
    newest = staged + length % STAGED * CHANNELS + tl.zeros((1, 1), tl.int32)
    if is_key:
        key = k + sequence * k_strides[0] + head * k_strides[2] + tl.zeros((1, 1), tl.int32)
        rotate(key, newest, True, True, cos, sin, k_weight, eps, offset, SIZE, PAIRS)
    else:
        tl.store(newest + channel, tl.load(v + sequence * v_strides[0] + head * v_strides[2] + channel, valid), valid)
    if first_staged > first:  # after a deep rollback, only codes are left of these tokens
        lost = (position < tl.minimum(first_staged, length)) & valid
        restored = dequantize(tl.load(codes + row * CHANNELS + channel, lost, 0), tl.load(scales + channel, valid, 0.0))
        values = tl.where(lost, tl.clamp(restored, -FLOAT_MAX, FLOAT_MAX).to(values.dtype), values)
        tl.store(ring, values, lost)
    tl.debug_barrier()
    values = tl.where(position == length, tl.load(ring, (position == length) & valid, 0.0), values)

    exact = scale_from_amax(tl.max(finite_abs(values), 0, keep_dims=True))
    scale = ((exact.to(tl.int32, bitcast=True) + 0xFFFF) & -0x10000).to(tl.float32, bitcast=True)  # up to a bf16
    tl.store(scales + channel, scale, valid)
    filled = (position <= length) & valid
    values = tl.where(filled, values, scale)  # dividing a zero takes the slow path, at five times the cost
    tl.store(codes + row * CHANNELS + channel, quantize(values, scale), filled)


def launches(problem: Problem, plan: Plan, args: Args) -> list[Launch]:
    (batch, capacity, kv_heads, size), q_heads = args.k_codes.shape, args.q.shape[2]
    inputs = (args.q, args.k, args.v, args.cos, args.sin)
    state = (args.k_codes, args.v_codes, args.k_scale, args.v_scale, args.k_staged, args.v_staged)
    arguments = (
        *(*inputs, args.q_weight, args.k_weight, args.output, *state, args.seq_lens, args.staged_from),
        *(*map(leading_strides, inputs), capacity, float(args.eps), float(args.weight_offset)),
        *(q_heads, kv_heads, plan.heads, size, args.cos.shape[2], torch.finfo(args.k.dtype).max, plan.pdl),
    )
    grid = (batch, 2 * kv_heads + ceil_div(q_heads, plan.heads), 1)
    _, advance = kv_cache.launches(kv_plan.Problem(1, kv_heads * size), kv_plan.Plan(size, plan.warps), args)
    options = {"num_warps": plan.warps, "launch_pdl": plan.pdl}
    return [Launch(rope_int8_kernel, grid, arguments, options), advance]
