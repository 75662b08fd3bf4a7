"""Storing a program's result, and merging the results of splits. Both implementations call these functions.

The workspace holds fp32 results [queries, splits, head size], and then their log-sum-exps [queries, splits].
"""

import math
from typing import Any

import triton
import triton.language as tl

from floorline.kernels.parts.softmax import advance, conclude
from floorline.kernels.planning import ceil_div
from floorline.kernels.qsa_sparse_gqa_decode.addressing import ROWS
from floorline.kernels.qsa_sparse_gqa_decode.plan import MAX_SPLITS, Plan, Problem, split_count


@triton.jit
def finish(
    total, top, weight, row, head, real, channel, output, workspace, o_b,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr,
):  # fmt: skip
    """Normalises `total` [heads, channels] and stores it: as the result, or in the workspace as one split's."""
    log_total, factor = conclude(top, weight, None)
    result, stored = total * factor[:, None], real[:, None] & (channel[None, :] < SIZE)
    if workspace is None:
        tl.store(output + row * o_b + head[:, None] * SIZE + channel[None, :], result, stored)
    else:
        partials, splits = workspace.to(tl.pointer_type(tl.float32)), tl.num_programs(1)
        queries = (tl.num_programs(0) // ((GROUP + ROWS - 1) // ROWS)).to(tl.int64) * GROUP
        partial = (row * (KV_HEADS * GROUP) + head) * splits + tl.program_id(1)
        tl.store(partials + partial[:, None] * SIZE + channel[None, :], result, stored)
        tl.store(partials + queries * splits * SIZE + partial, log_total, real)


@triton.jit
def merge_splits(
    workspace, output, splits, o_b, split, channel, HEADS: tl.constexpr, SIZE: tl.constexpr, CHANNELS: tl.constexpr
):
    """A program takes some channels of one query. The order is fixed, so that the same call gives the same bits."""
    partials, query = workspace.to(tl.pointer_type(tl.float32)), tl.program_id(0).to(tl.int64)
    channel += tl.program_id(1) * CHANNELS
    present, stored = split < splits, (channel < SIZE) | (SIZE % CHANNELS == 0)
    own = partials + query * splits * SIZE
    results = tl.load(own + split[:, None] * SIZE + channel[None, :], present[:, None] & stored[None, :], 0.0)
    scores = tl.load(partials + (tl.num_programs(0).to(tl.int64) * SIZE + query) * splits + split, present, -math.inf)
    top, shift, _ = advance(-math.inf, tl.max(scores, 0))
    weights = tl.exp2(scores - shift)
    _, factor = conclude(top, tl.sum(weights, 0), None)
    merged = tl.sum(results * weights[:, None], 0) * factor
    tl.store(output + query // HEADS * o_b + query % HEADS * SIZE + channel, merged, stored)


def merge_launch(problem: Problem, plan: Plan, t: Any) -> tuple[tuple[int, int, int], tuple[Any, ...]]:
    """A merge kernel's grid and arguments. Three sizes of tile serve all counts of splits."""
    heads, splits = problem.kv_heads * problem.group, split_count(problem, plan)
    most, channels = next(tile for tile in ((4, 128), (16, 32), (MAX_SPLITS, 32)) if splits <= tile[0])
    grid = (problem.length * heads, ceil_div(problem.head_size, channels), 1)
    return grid, (t.workspace, t.output, splits, t.output.strides[0], heads, problem.head_size, most, channels)
