# mypy: allow-untyped-defs, disable-error-code="assignment, misc"
"""The online softmax of a 64 x 64 fragment. The tensor cores wait for it, so its usual step has no shuffle."""

import math
from typing import Any, NamedTuple

from floorline.kernels.parts import ptx, wgmma
from floorline.kernels.parts.softmax import rounded_product, update_max
from floorline.kernels.runtime.gluon import gl, jit

RESCALE_THRESHOLD = gl.constexpr(6.0)  # in powers of two: bf16 probs have the range


class Softmax(NamedTuple):
    """A pair of each, for the thread's two heads."""

    row_max: Any  # may lag behind the largest score: see RESCALE_THRESHOLD
    row_sum: Any  # of this thread's keys
    max_logit: Any  # likewise


@jit
def new_softmax():
    lowest, zero = gl.to_tensor(-math.inf), gl.to_tensor(0.0)
    return Softmax((lowest, lowest), (zero, zero), (lowest, lowest))


@jit
def quad_max(x):
    x = gl.maximum(x, ptx.shfl_xor(x, 1))
    return gl.maximum(x, ptx.shfl_xor(x, 2))


@jit
def quad_sum(x):
    x += ptx.shfl_xor(x, 1)
    return x + ptx.shfl_xor(x, 2)


@jit
def _hide_invalid(scores, step, lane):
    keys, hidden = (step.low_keys >> 2 * (lane & 3), step.high_keys >> 2 * (lane & 3)), ()
    for i in gl.static_range(32):
        hidden += (gl.where(keys[i // 16] & 1 << i % 16 // 4 * 8 + i % 2 != 0, scores[i], -math.inf),)
    return hidden


@jit
def _own_max(scores, HEAD: gl.constexpr):
    even, odd = scores[2 * HEAD], scores[2 * HEAD + 1]
    for i in gl.static_range(4 + 2 * HEAD, 32, 4):
        even, odd = gl.maximum(even, scores[i]), gl.maximum(odd, scores[i + 1])
    return gl.maximum(even, odd)


@jit
def softmax_step(products, state, acc, step, all_valid, scale, lane, FIRST: gl.constexpr):
    """Return a step's probs as bf16 pairs, its alphas, the new state, and `acc` rescaled."""
    scores = ()
    for i in gl.static_range(32):
        scores += (rounded_product(products[i], scale),)
    if not all_valid:
        scores = _hide_invalid(scores, step, lane)
    own = _own_max(scores, 0), _own_max(scores, 1)
    maxima, alphas = state.row_max, (gl.to_tensor(1.0), gl.to_tensor(1.0))
    if FIRST:
        maxima = quad_max(own[0]), quad_max(own[1])
    elif not ptx.vote_all(~((own[0] > maxima[0] + RESCALE_THRESHOLD) | (own[1] > maxima[1] + RESCALE_THRESHOLD))):
        upper, lower = update_max(maxima[0], quad_max(own[0])), update_max(maxima[1], quad_max(own[1]))
        maxima, alphas = (upper[0], lower[0]), (upper[2], lower[2])
        acc = wgmma.scale_rows(acc, alphas)
    shifts = gl.where(maxima[0] == -math.inf, 0.0, maxima[0]), gl.where(maxima[1] == -math.inf, 0.0, maxima[1])
    probs, sums = (), (state.row_sum[0] * alphas[0], state.row_sum[1] * alphas[1])
    for i in gl.static_range(0, 32, 4):
        run = ()
        for j in gl.static_range(4):
            run += (gl.exp2(scores[i + j] - shifts[j // 2]),)
        probs += (ptx.cvt_bf16x2(run[0], run[1]), ptx.cvt_bf16x2(run[2], run[3]))
        sums = sums[0] + (run[0] + run[1]), sums[1] + (run[2] + run[3])
    logits = gl.maximum(state.max_logit[0], own[0]), gl.maximum(state.max_logit[1], own[1])
    return probs, alphas, Softmax(maxima, sums, logits), acc
