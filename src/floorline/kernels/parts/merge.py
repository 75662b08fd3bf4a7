# mypy: allow-untyped-defs
"""Partial results of a softmax whose keys were split among programs, and their merge.

`count` partials lie in scratch memory as fp32: normalised results [count, ROWS, WIDTH], then their log-sum-exps in
base 2 [count, ROWS]. A tile's partials are neighbours.
"""

import math

import triton
import triton.language as tl

from floorline.kernels.parts.softmax import advance, conclude


@triton.jit
def store_partial(scratch, index, count, result, log_total, row, channel, real, ROWS: tl.constexpr):
    WIDTH: tl.constexpr = result.shape[1]
    tl.store(scratch + (index * ROWS + row[:, None]) * WIDTH + channel[None, :], result, real[:, None])
    tl.store(scratch + (count * WIDTH + index) * ROWS + row, log_total, real)


@triton.jit
def merged(scratch, first, splits, count, row, real, ROWS: tl.constexpr, WIDTH: tl.constexpr):
    """Some rows' result and log-sum-exp. The order is fixed, so that the same call gives the same bits."""
    top, weight = tl.full(row.shape, -math.inf, tl.float32), tl.zeros(row.shape, tl.float32)
    total = tl.zeros([row.shape[0], WIDTH], tl.float32)
    for start in range(0, splits, 4):
        for i in tl.static_range(4):  # their loads are in flight together
            place, present = (first + start + i) * ROWS + row, real & (start + i < splits)
            result = tl.load(scratch + place[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :], present[:, None], 0.0)
            score = tl.load(scratch + count * WIDTH * ROWS + place, present, -math.inf)
            top, shift, decay = advance(top, score)
            share = tl.exp2(score - shift)
            total, weight = total * decay[:, None] + result * share[:, None], weight * decay + share
    log_total, factor = conclude(top, weight, None)
    return total * factor[:, None], log_total
