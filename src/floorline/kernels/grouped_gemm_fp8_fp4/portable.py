# mypy: allow-untyped-defs
"""The grouped GEMM in plain Triton, one tile a CTA, for any layout. Both operands are decoded to bf16, exactly."""

import dataclasses
import math

import torch
import triton
import triton.language as tl

from floorline.kernels.grouped_gemm_fp8_fp4.plan import WEIGHT_GROUP, Args, Plan, Problem
from floorline.kernels.grouped_gemm_fp8_fp4.tile_scheduler import cumulative_tiles, find_tile, group_rows, surely_owned
from floorline.kernels.parts.convert import decode_e2m1, decode_e4m3, decode_ue8m0
from floorline.kernels.planning import ceil_div, next_power_of_2
from floorline.kernels.runtime.launch import Launch

GROUP = tl.constexpr(WEIGHT_GROUP)


@triton.jit
def _apply_scales(values, exponents):
    grouped = values.reshape(values.shape[0], values.shape[1] // GROUP, GROUP) * decode_ue8m0(exponents)[:, :, None]
    return grouped.to(tl.bfloat16).reshape(values.shape)


@triton.jit
def load_weights(w_rows, w_scales, mask, step, K, BLOCK_K: tl.constexpr):
    """Return one step of K from rows of weights, in bf16, with zeros past K and where `mask` is false."""
    byte = step * (BLOCK_K // 2) + tl.arange(0, BLOCK_K // 2)[None, :]
    group = step * (BLOCK_K // GROUP) + tl.arange(0, BLOCK_K // GROUP)[None, :]
    pairs = tl.load(w_rows + byte, mask & (byte < K // GROUP * (GROUP // 2)), 0).to(tl.int32)
    exponents = tl.load(w_scales + group, mask & (group < K // GROUP), 0)
    return _apply_scales(tl.interleave(decode_e2m1(pairs), decode_e2m1(pairs >> 4)), exponents)


@triton.jit
def _fill_skipped_rows(
    out, out_stride, offsets, tile_ends, experts, M, N, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr
):
    """Fill what no CTA computes of this CTA's share of the output. A row that no expert owns gets zeros.

    Groups that overlap can have more tiles than there are CTAs. A row that only the surplus tiles cover gets NaN.
    """
    column_tiles = tl.cdiv(N, BLOCK_N)
    tiles_left = tl.num_programs(0) // column_tiles
    first_row = min(tl.program_id(0) // column_tiles, tl.cdiv(M, BLOCK_M)) * BLOCK_M
    complete = surely_owned(first_row, BLOCK_M, offsets, experts, M) & (tl.max(tile_ends) <= tiles_left)
    if (first_row < M) & ~complete:
        row = first_row + tl.arange(0, BLOCK_M)[:, None]
        column = tl.program_id(0) % column_tiles * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
        skipped, fill = row < M, tl.zeros((BLOCK_M, 1), tl.float32)
        for expert in range(experts):
            start, count = group_rows(offsets, expert, experts, M)
            owned = (row >= start) & (row < start + count)
            skipped &= ~owned | ((row - start) // BLOCK_M >= tiles_left)
            fill, tiles_left = tl.where(owned, math.nan, fill), max(tiles_left - tl.cdiv(count, BLOCK_M), 0)
        tl.store(out + row.to(tl.int64) * out_stride + column, fill, skipped & (column < N))


@triton.jit(do_not_specialize=["M", "experts"])
def grouped_gemm_kernel(
    a, a_scale, w, w_scale, offsets, out, M, experts, N, K,
    a_stride, a_scale_stride, w_expert, w_stride, w_scale_expert, w_scale_stride, out_stride,
    A_GROUP: tl.constexpr, EXPERTS: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    expert_ids, column_tiles = tl.arange(0, EXPERTS), tl.cdiv(N, BLOCK_N)
    tile_ends = cumulative_tiles(offsets, expert_ids, experts, M, BLOCK_M)
    expert, first, rows = find_tile(tl.program_id(0) // column_tiles, tile_ends, offsets, experts, M, BLOCK_M)
    _fill_skipped_rows(out, out_stride, offsets, tile_ends, experts, M, N, BLOCK_M, BLOCK_N)
    if rows > 0:
        row = tl.arange(0, BLOCK_M)[:, None]
        column = tl.program_id(0) % column_tiles * BLOCK_N + tl.arange(0, BLOCK_N)
        row_mask, column_mask = row < rows, column[:, None] < N
        row, column = (first + row).to(tl.int64), column.to(tl.int64)
        a_rows, a_scales = a.to(tl.pointer_type(tl.uint8)) + row * a_stride, a_scale + row * a_scale_stride
        w_rows = w + expert.to(tl.int64) * w_expert + column[:, None] * w_stride
        w_scales = w_scale + expert.to(tl.int64) * w_scale_expert + column[:, None] * w_scale_stride
        acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for step in range(tl.cdiv(K, BLOCK_K)):
            k = step * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
            group = step * (BLOCK_K // GROUP) + tl.arange(0, BLOCK_K // GROUP)[None, :]
            weights = load_weights(w_rows, w_scales, column_mask, step, K, BLOCK_K)
            a_exponents = tl.load(a_scales + group // (A_GROUP // GROUP), row_mask & (group < K // GROUP), 0)
            activations = _apply_scales(decode_e4m3(tl.load(a_rows + k, row_mask & (k < K), 0)), a_exponents)
            acc = tl.dot(activations, weights.T, acc)
        tl.store(out + row * out_stride + column[None, :], acc, row_mask & (column[None, :] < N))


def launches(problem: Problem, plan: Plan, args: Args) -> list[Launch]:
    m, experts = problem.length, problem.experts
    max_row_tiles = min(m, experts + m // plan.rows)
    codes = dataclasses.replace(args.a, dtype=torch.uint8)  # Triton refuses even a pointer to FP8 on SM80
    tensors = (codes, args.a_scale, args.w, args.w_scale, args.offsets, args.out)
    strides = (args.a.strides[0], args.a_scale.strides[0], *args.w.strides[:2], *args.w_scale.strides[:2])
    tiling = (problem.group, next_power_of_2(experts), plan.rows, plan.columns, plan.depth)
    arguments = (*tensors, m, experts, problem.n, problem.k, *strides, args.out.strides[0], *tiling)
    grid = (max_row_tiles * ceil_div(problem.n, plan.columns), 1, 1)
    return [Launch(grouped_gemm_kernel, grid, arguments, {"num_warps": 4, "num_stages": plan.stages})]
