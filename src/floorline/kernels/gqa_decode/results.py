"""Storing a program's result, and merging the results of splits. Both implementations call these functions.

The workspace holds fp32 results [queries, splits, head size], and then their log-sum-exps [queries, splits].
"""

import math
from typing import Any

import triton
import triton.language as tl

from floorline.kernels.gqa_decode.plan import Plan, Problem, split_count
from floorline.kernels.parts.softmax import LOG2_E, advance, conclude
from floorline.kernels.planning import ceil_div, next_power_of_2

MERGE_VARYING = ("splits", "lse_stride")


@triton.jit
def finish(
    total, top, weight, sequence, token, head, channel, sink, output, lse, workspace, o_b, lse_stride,
    ROWS: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, TOKENS: tl.constexpr, SIZE: tl.constexpr,
    LSE_UNIT: tl.constexpr,
):  # fmt: skip
    """Normalises `total` [rows, channels] and stores it: as the result, or in the workspace as one split's."""
    real, query = token < TOKENS, token * (KV_HEADS * GROUP) + head
    extra = None
    if sink is not None:
        extra = tl.load(sink + head, real & (tl.program_id(1) == 0), -math.inf).to(tl.float32) * LOG2_E
    log_total, factor = conclude(top, weight, extra)
    result, stored = total * factor[:, None], real[:, None] & (channel[None, :] < SIZE)
    if workspace is None:
        tl.store(output + sequence * o_b + query[:, None] * SIZE + channel[None, :], result, stored)
        if lse is not None:
            tl.store(lse + sequence * lse_stride + query, log_total * LSE_UNIT, real)
    else:
        partials, splits = workspace.to(tl.pointer_type(tl.float32)), tl.num_programs(1)
        queries = (tl.num_programs(0) // ((GROUP * TOKENS + ROWS - 1) // ROWS)).to(tl.int64) * (GROUP * TOKENS)
        partial = (sequence * (TOKENS * KV_HEADS * GROUP) + query) * splits + tl.program_id(1)
        tl.store(partials + partial[:, None] * SIZE + channel[None, :], result, stored)
        tl.store(partials + queries * splits * SIZE + partial, log_total, real)


@triton.jit
def merge_splits(
    workspace, output, lse, splits, o_b, lse_stride, split, channel,
    LSE_UNIT: tl.constexpr, QUERIES: tl.constexpr, SIZE: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    """A program takes some channels of one query. The order is fixed, so that the same call gives the same bits."""
    partials, index = workspace.to(tl.pointer_type(tl.float32)), tl.program_id(0)
    sequence, query = (index // QUERIES).to(tl.int64), index % QUERIES
    channel += tl.program_id(1) * CHANNELS
    present, stored = split < splits, (channel < SIZE) | (SIZE % CHANNELS == 0)
    own = partials + index.to(tl.int64) * splits * SIZE
    results = tl.load(own + split[:, None] * SIZE + channel[None, :], present[:, None] & stored[None, :], 0.0)
    scores = tl.load(partials + (tl.num_programs(0).to(tl.int64) * SIZE + index) * splits + split, present, -math.inf)
    top, shift, _ = advance(-math.inf, tl.max(scores, 0))
    weights = tl.exp2(scores - shift)
    log_total, factor = conclude(top, tl.sum(weights, 0), None)
    tl.store(output + sequence * o_b + query * SIZE + channel, tl.sum(results * weights[:, None], 0) * factor, stored)
    if lse is not None:
        tl.store(lse + sequence * lse_stride + query, log_total * LSE_UNIT, tl.program_id(1) == 0)


def result_arguments(t: Any) -> tuple[int, int, float]:
    """o_b, lse_stride and LSE_UNIT."""
    return t.output.strides[0], t.lse.strides[0] if t.lse else 0, 1.0 if t.lse_base2 else math.log(2)


def merge_launch(problem: Problem, plan: Plan, t: Any) -> tuple[tuple[int, int, int], tuple[Any, ...]]:
    """A merge kernel's grid, and its parameters from `workspace` to `CHANNELS`."""
    queries, splits = problem.kv_heads * problem.rows, split_count(problem, plan)
    channels = 128 if splits <= 4 else 32
    sizes = (queries, problem.head_size, next_power_of_2(splits), channels)
    grid = (problem.length * queries, ceil_div(problem.head_size, channels), 1)
    return grid, (t.workspace, t.output, t.lse, splits, *result_arguments(t), *sizes)
