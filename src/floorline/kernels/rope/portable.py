# mypy: allow-untyped-defs
"""One launch for a layer's queries, keys and values. A head is three tiles: its two rotated halves, and the rest."""

import triton
import triton.language as tl

from floorline.kernels.planning import ceil_div
from floorline.kernels.rope.plan import Args, Plan, Problem
from floorline.kernels.runtime.launch import Launch
from floorline.kernels.runtime.tensor_meta import TensorMeta


@triton.constexpr_function
def _tile(size):
    return 1 << max(size - 1, 0).bit_length()


@triton.jit
def columns(COUNT: tl.constexpr):
    return tl.arange(0, _tile(COUNT))[None, :]


@triton.jit
def _heads(base, strides, sequence, token, head):
    return base + sequence * strides[0] + token * strides[1] + head * strides[2]


@triton.jit
def rotate(source, target, valid, stored, cos, sin, weight, eps, offset, SIZE: tl.constexpr, PAIRS: tl.constexpr):
    """Normalise and rotate the `valid` heads at the pointers `source` [heads, 1], and write those that are `stored`."""
    pair, other = columns(PAIRS), 2 * PAIRS + columns(SIZE - 2 * PAIRS)
    is_pair, is_other = pair < PAIRS, other < SIZE
    first = tl.load(source + pair, valid & is_pair, 0.0).to(tl.float32)
    second = tl.load(source + PAIRS + pair, valid & is_pair, 0.0).to(tl.float32)
    rest = tl.load(source + other, valid & is_other, 0.0).to(tl.float32)
    cosine, sine = tl.load(cos + pair, is_pair, 0.0).to(tl.float32), tl.load(sin + pair, is_pair, 0.0).to(tl.float32)
    if weight is not None:
        squares = tl.sum(first * first + second * second, 1, keep_dims=True) + tl.sum(rest * rest, 1, keep_dims=True)
        factor = tl.rsqrt(squares * (1.0 / SIZE) + eps)
        first *= factor * (tl.load(weight + pair, is_pair, 0.0).to(tl.float32) + offset)
        second *= factor * (tl.load(weight + PAIRS + pair, is_pair, 0.0).to(tl.float32) + offset)
        rest *= factor * (tl.load(weight + other, is_other, 0.0).to(tl.float32) + offset)
    tl.store(target + pair, first * cosine - second * sine, stored & is_pair)
    tl.store(target + PAIRS + pair, second * cosine + first * sine, stored & is_pair)
    tl.store(target + other, rest, stored & is_other)


@triton.jit(do_not_specialize=["tokens", "capacity"])
def rope_kernel(
    q, k, v, cos, sin, q_weight, k_weight, seq_lens, output, k_cache, v_cache,
    q_strides, k_strides, v_strides, cos_strides, sin_strides, output_strides, k_cache_strides, v_cache_strides,
    tokens, capacity, eps, offset,
    Q_HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HEADS: tl.constexpr, SIZE: tl.constexpr, PAIRS: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    sequence, token = (tl.program_id(0) // tokens).to(tl.int64), (tl.program_id(0) % tokens).to(tl.int64)
    cos += sequence * cos_strides[0] + token * cos_strides[1]
    sin += sequence * sin_strides[0] + token * sin_strides[1]
    head = (tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]).to(tl.int64)
    Q_TILES: tl.constexpr = (Q_HEADS + HEADS - 1) // HEADS
    if PDL:  # it does not let attention start early, which may be part of what slows a layer of overlapped launches
        tl.extra.cuda.gdc_wait()
    if tl.program_id(1) < Q_TILES:
        source = _heads(q, q_strides, sequence, token, head)
        target = _heads(output, output_strides, sequence, token, head)
        rotate(source, target, head < Q_HEADS, head < Q_HEADS, cos, sin, q_weight, eps, offset, SIZE, PAIRS)
    else:
        kv_head, slot = head - Q_TILES * HEADS, token
        if seq_lens is not None:
            slot += tl.load(seq_lens + sequence).to(tl.int64) - tokens
        valid = kv_head < KV_HEADS
        stored = valid & (slot >= 0) & (slot < capacity)
        channel = columns(SIZE)
        if v is not None:
            values = tl.load(_heads(v, v_strides, sequence, token, kv_head) + channel, valid & (channel < SIZE))
        keys = _heads(k, k_strides, sequence, token, kv_head)
        key_slots = _heads(k_cache, k_cache_strides, sequence, slot, kv_head)
        rotate(keys, key_slots, valid, stored, cos, sin, k_weight, eps, offset, SIZE, PAIRS)
        if v is not None:
            value_slots = _heads(v_cache, v_cache_strides, sequence, slot, kv_head)
            tl.store(value_slots + channel, values, stored & (channel < SIZE))


def leading_strides(meta: TensorMeta) -> tuple[int, ...]:
    """Give an axis of one a stride of 0, which broadcasts it, and spares Triton a compile for each value it sees."""
    return tuple(stride if size > 1 else 0 for size, stride in zip(meta.shape[:-1], meta.strides[:-1], strict=True))


def launches(problem: Problem, plan: Plan, args: Args) -> list[Launch]:
    (_, tokens, q_heads, size), kv_heads, pairs = args.q.shape, args.k.shape[2], args.cos.shape[2]
    tensors = (args.q, args.k, args.v, args.cos, args.sin, args.q_weight, args.k_weight, args.seq_lens)
    outputs = (args.output, args.k_cache, args.v_cache)
    strides = [meta and leading_strides(meta) for meta in (*tensors[:5], *outputs)]
    numbers = (tokens, args.k_cache.shape[1], float(args.eps), float(args.weight_offset))
    arguments = (*tensors, *outputs, *strides, *numbers, q_heads, kv_heads, plan.heads, size, pairs, plan.pdl)
    grid = (problem.length, ceil_div(q_heads, plan.heads) + ceil_div(kv_heads, plan.heads), 1)
    return [Launch(rope_kernel, grid, arguments, {"num_warps": plan.warps, "launch_pdl": plan.pdl})]
