# mypy: allow-untyped-defs
"""Online softmax in base 2, whose keys may be split among programs. Triton and Gluon kernels can both call it.

The compiler fuses `scores * scale - shift` into one FMA. The largest score then gives not 0 but the rounding error of
`shift`, which from about 2^28 on takes its prob out of range. So a kernel does one of two things:
- It rounds the scaled scores first, by masking them with a run-time `where` or by `rounded_product`, and calls
  `update_max`.
- It keeps the FMA, which saves an instruction for each score, and takes its operands from `scale_and_shift`.
"""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl

LOG2_E = tl.constexpr(math.log2(math.e))
# A shift stays under twice 2^27. Its rounding error is then at most 8, which leaves fp16 probs in range, and a score
# one ulp below a larger maximum still gets at most 2^-8 of its weight.
SHIFT_EXPONENT = tl.constexpr(27)


class Lse(NamedTuple):
    """A log-sum-exp as its two terms. Added to a large maximum, the second is lost, and a merge needs it."""

    row_max: Any
    log_sum: Any


@triton.jit
def split_range(first, end, split, num_splits, STEP: tl.constexpr):
    """Return one split's part of the keys from `first` to `end`. It starts at a multiple of STEP, and may be empty."""
    skipped = first // STEP
    steps = (end + STEP - 1) // STEP - skipped
    per_split, longer = steps // num_splits, steps % num_splits
    low = skipped + split * per_split + tl.minimum(split, longer)
    return low * STEP, tl.minimum((low + per_split + (split < longer)) * STEP, end)


@triton.jit
def update_max(row_max, step_max):
    """Return the new maximum, the shift to subtract from this step's scores, and alpha, which rescales earlier sums."""
    new_max = tl.maximum(row_max, step_max)
    shift = tl.where(new_max == -math.inf, 0.0, new_max)  # a query that has seen no key gets probs of 0, not NaN
    return new_max, shift, tl.exp2(row_max - shift)


@triton.jit
def rounded_product(a, b):
    """Return a * b in a form that the compiler does not fuse into a later sum."""
    return tl.fma(a, b, 0.0)


@triton.jit
def scale_and_shift(raw_max, scale):
    """Return each row's operands for `exp2(scores * row_scale - shift)`, given its largest unscaled score.

    `row_scale` is `scale`, which must be positive, unless the shift would be too large. It is then the power of two
    that brings the maximum to 2^SHIFT_EXPONENT, so that the shift is exact.
    """
    # Inverting the exponent's bits takes 2^e to 2^(1 - e). As integers, positive floats keep their order.
    limit = ((raw_max.to(tl.uint32, bitcast=True) ^ 0x7F800000) & 0x7F800000) + (SHIFT_EXPONENT - 1 << 23)
    row_scale = tl.minimum(limit, scale.to(tl.uint32, bitcast=True)).to(tl.float32, bitcast=True)
    return row_scale, rounded_product(raw_max, row_scale)


@triton.jit
def update_raw_max(raw_max, step_max, scale, LAG: tl.constexpr):
    """Return the new unscaled maximum, its `scale_and_shift`, and alpha, which rescales earlier sums.

    `raw_max` must start at the lowest finite number. It moves only once a score exceeds it by LAG, after scaling.
    """
    new_max = tl.where(step_max > raw_max + LAG / scale, step_max, raw_max)
    row_scale, shift = scale_and_shift(new_max, scale)
    return new_max, row_scale, shift, tl.exp2(rounded_product(raw_max, row_scale) - shift)


@triton.jit
def finalize(row_max, row_sum, sink):
    """Return the `Lse`, and the factor that normalises the accumulator. `sink` is a score that has no value."""
    alpha = 1.0
    if sink is not None:
        row_max, shift, alpha = update_max(row_max, sink)
        # The sink comes scaled to base 2, so `sink - shift` is an FMA too.
        row_sum = row_sum * alpha + tl.where(sink == shift, 1.0, tl.exp2(sink - shift))
    row_sum = tl.where(row_sum == 0, 1.0, row_sum)  # the maximum is then -inf already
    return Lse(row_max, tl.log2(row_sum)), alpha / row_sum


FP16_MAX, BF16_MAX = tl.constexpr(65504.0), tl.constexpr((2 - 2**-7) * 2.0**127)
ROUNDING = tl.constexpr(1 / 32)  # how far codes and rounded probs may lift a mean above its values, as a share of it
# Over an INT8 cache the sums are multiplied by 2^-32, so that 2^31 of bf16's largest values add up within fp32.
HEADROOM_BITS = tl.constexpr(32)
HEADROOM = tl.constexpr(2.0**-HEADROOM_BITS.value)


@triton.jit
def clamp_rounding(mean, limit):
    """Clamp a weighted mean to `limit` where only rounding can have taken it past. One further out stays as it is."""
    return tl.where(tl.abs(mean) * (1 - ROUNDING) <= limit, tl.clamp(mean, -limit, limit), mean)


@triton.jit
def within_range(result, TYPE: tl.constexpr):
    """Clamp a result that only rounding took beyond the range of fp16, if that is the TYPE to store it in."""
    if TYPE.is_fp16():
        result = clamp_rounding(result, FP16_MAX)
    return result
