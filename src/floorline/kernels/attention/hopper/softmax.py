# mypy: allow-untyped-defs, disable-error-code="assignment"
"""Masks and online softmax on a thread's fragment of scores, which holds parts of two rows (`parts/wgmma.py`).

A row's shift follows its maximum only once that has risen by RESCALE_THRESHOLD. So the usual block needs no maximum,
only a test that no score is above a bound, and then no shuffle and no rescaling either. The guard for huge scores lies
on the other, rare path. Every instruction counts: beside running wgmmas, a warp issues one in about five cycles.
"""

from typing import Any, NamedTuple

from floorline.kernels.parts import ptx
from floorline.kernels.parts.softmax import clamp_rounding, rounded_product, scale_and_shift
from floorline.kernels.parts.wgmma_softmax import FP32_LOWEST, RESCALE_THRESHOLD
from floorline.kernels.runtime.gluon import gl, jit

INT32_LOWEST = gl.constexpr(-(2**31))
_SELECT = gl.constexpr(
    "{ .reg .pred p; .reg .b32 bit; and.b32 bit, $2, $3; setp.ne.b32 p, bit, 0; selp.f32 $0, $1, 0fFF800000, p; }"
)


class Row(NamedTuple):
    raw_max: Any  # unscaled
    scale: Any  # with `shift`, as `scale_and_shift` gives them
    shift: Any
    bound: Any  # the bits of the least score that moves the maximum; the least int32 if that score is negative
    sum: Any  # of this thread's columns


@jit
def of_row(fragment, ROW: gl.constexpr):
    """Return the elements of the thread's first or second row, in the order of their columns."""
    values = ()
    for i in gl.static_range(2 * ROW, len(fragment), 4):
        values += (fragment[i], fragment[i + 1])
    return values


@jit
def clamp_rows(fragment, limits):
    """Apply `clamp_rounding`, if any value of the warp is beyond its row's limit. That test costs a quarter as much."""
    beyond = gl.to_tensor(False)
    for i in gl.static_range(len(fragment)):
        beyond |= gl.abs(fragment[i]) > limits[i // 2 % 2]
    if not ptx.vote_all(~beyond):
        clamped = ()
        for i in gl.static_range(len(fragment)):
            clamped += (clamp_rounding(fragment[i], limits[i // 2 % 2]),)
        fragment = clamped
    return fragment


@jit
def _own_columns_below(column, lane):
    """Count the thread's columns before `column`."""
    return (column >> 3) * 2 + gl.minimum(gl.maximum((column & 7) - 2 * (lane & 3), 0), 2)


@jit
def _mask_row(values, present, limit, window, lane):
    limit = gl.maximum(limit, 0)
    begun, ended = _own_columns_below(limit - window, lane), _own_columns_below(limit, lane)
    visible, masked = present & ptx.bits_from(begun) & ~ptx.bits_from(ended), ()
    for i in gl.static_range(len(values)):  # from this form, ptxas makes seven predicates with one instruction
        masked += (gl.inline_asm_elementwise(_SELECT, "=f,f,r,n", [values[i], visible, 1 << i], gl.float32, False, 1),)
    return masked


@jit
def mask(scores, word, limits, window, lane):
    """Keep the columns whose bit is set in a quad's `word`s, and that are in the `window` before their row's limit."""
    present = 0
    for i in gl.static_range((len(scores) + 15) // 16):  # the product gathers the thread's two bits of each byte
        pairs = (ptx.shfl_idx(word, i) >> 2 * (lane & 3) & 0x03030303).to(gl.uint32)
        present |= (pairs * 0x01041040 >> 24 << 8 * i).to(gl.int32)
    upper = _mask_row(of_row(scores, 0), present, limits[0], window, lane)
    lower = _mask_row(of_row(scores, 1), present, limits[1], window, lane)
    masked = ()
    for i in gl.static_range(0, len(upper), 2):
        masked += (upper[i], upper[i + 1], lower[i], lower[i + 1])
    return masked


@jit
def _follow_maximum(values, raw_max, row_sum, scale):
    """Return the `Row` whose maximum covers `values`, and alpha, which rescales earlier sums."""
    even, odd = raw_max, values[0]
    for i in gl.static_range(1, len(values)):
        even, odd = odd, gl.maximum(even, values[i])
    new_max = gl.maximum(even, odd)
    new_max = gl.maximum(new_max, ptx.shfl_xor(new_max, 1))
    new_max = gl.maximum(new_max, ptx.shfl_xor(new_max, 2))
    row_scale, shift = scale_and_shift(new_max, scale)
    alpha = gl.exp2(rounded_product(raw_max, row_scale) - shift)
    bound = (new_max + RESCALE_THRESHOLD * ptx.rcp_approx(scale)).to(gl.int32, bitcast=True)
    return Row(new_max, row_scale, shift, gl.where(bound < 0, INT32_LOWEST, bound + 1), row_sum * alpha), alpha


@jit
def first_rows(scores, scale):
    """Return the two `Row`s of a tile's first block, with empty sums."""
    upper, _ = _follow_maximum(of_row(scores, 0), gl.to_tensor(FP32_LOWEST), 0.0, scale)
    lower, _ = _follow_maximum(of_row(scores, 1), gl.to_tensor(FP32_LOWEST), 0.0, scale)
    return upper, lower


@jit
def follow_maxima(scores, rows, scale):
    """Return the `Row`s whose shifts suit `scores`, and their alphas."""
    upper, upper_alpha = _follow_maximum(of_row(scores, 0), rows[0].raw_max, rows[0].sum, scale)
    lower, lower_alpha = _follow_maximum(of_row(scores, 1), rows[1].raw_max, rows[1].sum, scale)
    return (upper, lower), (upper_alpha, lower_alpha)


@jit
def _largest_bits(values):
    """Return the largest value's bits if any is positive. An integer maximum of three is one instruction."""
    TEXT: gl.constexpr = "{ .reg .b32 t; max.s32 t, $1, $2; max.s32 $0, t, $3; }"
    top = values[0].to(gl.int32, bitcast=True)
    for i in gl.static_range(1, len(values), 2):
        operands = [top, values[i], values[(i + 1) % len(values)]]
        top = gl.inline_asm_elementwise(TEXT, "=r,r,r,r", operands, gl.int32, True, 1)
    return top


@jit
def has_grown(scores, rows):
    """Return whether a score of the warp is too large for its row's shift."""
    TEXT: gl.constexpr = "setp.ge.s32 $0, $1, $2; setp.ge.or.s32 $0, $3, $4, $0; vote.sync.any.pred $0, $0, -1;"
    operands = [_largest_bits(of_row(scores, 0)), rows[0].bound, _largest_bits(of_row(scores, 1)), rows[1].bound]
    return gl.inline_asm_elementwise(TEXT, "=b,r,r,r,r", operands, gl.int1, False, 1)


@jit
def _add_to_sum(row, probs):
    total = row.sum
    for i in gl.static_range(len(probs)):
        total = gl.inline_asm_elementwise("add.f32 $0, $1, $2;", "=f,f,f", [total, probs[i]], gl.float32, False, 1)
    return Row(row.raw_max, row.scale, row.shift, row.bound, total)


@jit
def exponentials(scores, rows, SUMMED_BY_PV: gl.constexpr):
    """Return the probs, and the `Row`s with their new sums. Being volatile, the work stays in this basic block."""
    probs = ()
    for i in gl.static_range(len(scores)):
        exponent = gl.fma(scores[i], rows[i // 2 % 2].scale, -rows[i // 2 % 2].shift)
        probs += (gl.inline_asm_elementwise("ex2.approx.ftz.f32 $0, $1;", "=f,f", [exponent], gl.float32, False, 1),)
    if not SUMMED_BY_PV:
        rows = _add_to_sum(rows[0], of_row(probs, 0)), _add_to_sum(rows[1], of_row(probs, 1))
    return probs, rows


@jit
def whole_sum(row):
    total = row.sum + ptx.shfl_xor(row.sum, 1)
    return total + ptx.shfl_xor(total, 2)
