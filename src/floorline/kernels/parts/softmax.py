# mypy: allow-untyped-defs
"""A softmax in base 2 that meets its scores a step at a time, and whose keys may be split among programs."""

import math

import triton
import triton.language as tl

LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def split_range(first, end, split, splits, STEP: tl.constexpr):
    """One split's share of the keys from `first` to `end`. Shares start at multiples of STEP, and may be empty."""
    skipped = first // STEP
    steps = (end + STEP - 1) // STEP - skipped
    share, longer = steps // splits, steps % splits
    low = skipped + split * share + tl.minimum(split, longer)
    return low * STEP, tl.minimum((low + share + (split < longer)) * STEP, end)


@triton.jit
def advance(top, step_top):
    """The new maximum, what to subtract from the step's scores, and what to multiply earlier sums by."""
    new_top = tl.maximum(top, step_top)
    shift = tl.where(new_top == -math.inf, 0.0, new_top)  # a query that has seen no key gets weights of 0, not NaN
    return new_top, shift, tl.exp2(top - shift)


@triton.jit
def conclude(top, total, sink):
    """The log-sum-exp, and the factor that normalises the weighted sum. `sink` is one more score, with no value."""
    decay = 1.0
    if sink is not None:
        top, shift, decay = advance(top, sink)
        total = total * decay + tl.exp2(sink - shift)
    total = tl.where(total == 0, 1.0, total)  # the maximum is then -inf already
    return top + tl.log2(total), decay / total
