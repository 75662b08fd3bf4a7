# mypy: allow-untyped-defs
"""A token's row stays in registers between the norm and the rotation. Tiles of heads pad 40 heads to 40, not to 64."""

import triton
import triton.language as tl

from floorline.kernels.rope.portable import leading_strides
from floorline.kernels.row_rope.plan import Args, Plan, Problem
from floorline.kernels.runtime.launch import Launch


@triton.jit
def _load_pairs(heads, valid, SIZE: tl.constexpr, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr):
    """Return the first and the second channel of each pair in fp32, from the pointers `heads` [tile, 1]."""
    if INTERLEAVED:
        channel = tl.arange(0, 2 * PAIRS)[None, :]
        both = tl.load(heads + channel, valid & (channel < SIZE), 0.0)
        first, second = tl.split(both.reshape(heads.shape[0], PAIRS, 2))
    else:
        pair = tl.arange(0, PAIRS)[None, :]
        first = tl.load(heads + pair, valid & (pair < SIZE // 2), 0.0)
        second = tl.load(heads + SIZE // 2 + pair, valid & (pair < SIZE // 2), 0.0)
    return first.to(tl.float32), second.to(tl.float32)


@triton.jit
def _load_table(heads, valid, SIZE: tl.constexpr, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr):
    if INTERLEAVED:
        first, second = _load_pairs(heads, valid, SIZE, PAIRS, INTERLEAVED)
    else:
        pair = tl.arange(0, PAIRS)[None, :]
        first = tl.load(heads + pair, valid & (pair < SIZE // 2), 0.0).to(tl.float32)
        second = first
    return first, second


@triton.jit
def _load_row(
    row, head_stride, eps,
    HEADS: tl.constexpr, TILE: tl.constexpr, SIZE: tl.constexpr, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr,
):  # fmt: skip
    """Return the pairs of each tile of heads, and the row's inverse RMS."""
    tiles, squares = (), 0.0
    for start in tl.static_range(0, HEADS, TILE):
        head = start + tl.arange(0, TILE)[:, None].to(tl.int64)
        first, second = _load_pairs(row + head * head_stride, head < HEADS, SIZE, PAIRS, INTERLEAVED)
        tiles += ((first, second),)  # type: ignore[assignment]
        squares += first * first + second * second
    return tiles, tl.rsqrt(tl.sum(squares) * (1.0 / (HEADS * SIZE)) + eps)


@triton.jit
def _store_rotated(
    heads, valid, pairs, inverse_rms, gains, cos, sin,
    SIZE: tl.constexpr, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr,
):  # fmt: skip
    gain = _load_pairs(gains, valid, SIZE, PAIRS, INTERLEAVED)
    a, b = pairs[0] * inverse_rms * gain[0], pairs[1] * inverse_rms * gain[1]
    first, second = a * cos[0] - b * sin[0], b * cos[1] + a * sin[1]
    if INTERLEAVED:
        channel = tl.arange(0, 2 * PAIRS)[None, :]
        tl.store(heads + channel, tl.join(first, second).reshape(heads.shape[0], 2 * PAIRS), valid & (channel < SIZE))
    else:
        pair = tl.arange(0, PAIRS)[None, :]
        tl.store(heads + pair, first, valid & (pair < SIZE // 2))
        tl.store(heads + SIZE // 2 + pair, second, valid & (pair < SIZE // 2))


@triton.jit(do_not_specialize=["tokens"])
def row_rope_kernel(
    q, k, cos, sin, q_weight, k_weight, q_out, k_out, q_strides, k_strides, cos_strides, sin_strides, tokens, eps,
    HEADS: tl.constexpr, TILE: tl.constexpr, SIZE: tl.constexpr, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    sequence, token = (tl.program_id(0) // tokens).to(tl.int64), (tl.program_id(0) % tokens).to(tl.int64)
    q += sequence * q_strides[0] + token * q_strides[1]
    q_tiles, q_factor = _load_row(q, q_strides[2], eps, HEADS, TILE, SIZE, PAIRS, INTERLEAVED)
    if k is not None:
        k += sequence * k_strides[0] + token * k_strides[1]
        k_tiles, k_factor = _load_row(k, k_strides[2], eps, HEADS, TILE, SIZE, PAIRS, INTERLEAVED)
    cos += sequence * cos_strides[0] + token * cos_strides[1]
    sin += sequence * sin_strides[0] + token * sin_strides[1]
    for i in tl.static_range((HEADS + TILE - 1) // TILE):
        head = i * TILE + tl.arange(0, TILE)[:, None].to(tl.int64)
        valid, at = head < HEADS, (row * HEADS + head) * SIZE
        c = _load_table(cos + head * cos_strides[2], valid, SIZE, PAIRS, INTERLEAVED)
        s = _load_table(sin + head * sin_strides[2], valid, SIZE, PAIRS, INTERLEAVED)
        _store_rotated(q_out + at, valid, q_tiles[i], q_factor, q_weight + head * SIZE, c, s, SIZE, PAIRS, INTERLEAVED)
        if k is not None:
            gains = k_weight + head * SIZE
            _store_rotated(k_out + at, valid, k_tiles[i], k_factor, gains, c, s, SIZE, PAIRS, INTERLEAVED)


def launches(problem: Problem, plan: Plan, args: Args) -> list[Launch]:
    strided, (_, tokens, heads, size) = (args.q, args.k, args.cos, args.sin), args.q.shape
    tensors = (*strided, args.q_weight, args.k_weight, args.q_out, args.k_out)
    strides = [meta and leading_strides(meta) for meta in strided]
    arguments = (*tensors, *strides, tokens, float(args.eps), heads, plan.heads, size, plan.pairs, args.interleaved)
    return [Launch(row_rope_kernel, (problem.length, 1, 1), arguments, {"num_warps": plan.warps})]
