# mypy: allow-untyped-defs
"""Online softmax between two wgmmas, in Gluon: a warpgroup's 64 rows of QK^T become the A operand of PV."""

import math

from floorline.kernels.parts.softmax import finalize, update_raw_max
from floorline.kernels.runtime.gluon import constexpr_function, gl, jit

# The shift follows the maximum only once that has risen by this much, so most steps leave the accumulator as it is.
# That gains 5%. The largest prob is then not exactly 1 and gets rounded, so with a threshold of 8 the error doubles.
RESCALE_THRESHOLD = gl.constexpr(3.0)
FP32_LOWEST = gl.constexpr(-(2 - 2.0**-23) * 2.0**127)


@constexpr_function
def mma_layout(columns):
    """Return the register layout of one warpgroup's [64, columns] wgmma accumulator."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@jit
def column_indices(scores):
    """Return each column's index as a constant part and the thread's own. Apart, they take one register and not 32."""
    column = gl.arange(0, scores.shape[1], gl.SliceLayout(0, scores.type.layout))[None, :]
    return column & ~6, column & 6


@jit
def mask_columns(scores, low, high):
    """Set to -inf the scores outside the columns from `low` up to each row's `high`."""
    fixed, own = column_indices(scores)
    return gl.where((fixed >= low - own) & (fixed < high[:, None] - own), scores, -math.inf)


@jit
def init_softmax(SIZE: gl.constexpr, KEYS: gl.constexpr):
    """Return acc, the maximum and row_sum before any key."""
    row_max = gl.full([64], FP32_LOWEST, gl.float32, gl.SliceLayout(1, mma_layout(KEYS)))
    return gl.zeros([64, SIZE], gl.float32, mma_layout(SIZE)), row_max, gl.zeros([64, 8], gl.float32, mma_layout(8))


@jit
def _row_max(scores):
    """Reduce in eight short chains, so that the exponentials start sooner. That gains up to 3% at head size 64."""
    runs = gl.max(scores.reshape(scores.shape[0], 4, scores.shape[1] // 32, 8), 2)
    return gl.convert_layout(gl.max(gl.max(runs, 1), 1), gl.SliceLayout(1, scores.type.layout), True)


@jit
def _add_probs(row_sum, alpha, probs):
    """Return the new `row_sum`. It is [rows, 8], so that each thread adds to its own part and needs no shuffle."""
    LAYOUT: gl.constexpr = row_sum.type.layout
    step_sum = gl.convert_layout(gl.sum(probs.reshape(probs.shape[0], probs.shape[1] // 8, 8), 1), LAYOUT, True)
    return row_sum * gl.convert_layout(alpha, gl.SliceLayout(1, LAYOUT), True)[:, None] + step_sum


@jit
def softmax_step(scores, raw_max, row_sum, scale):
    """Return probs, the new raw_max and row_sum, and alpha. `scores` and `raw_max` are unscaled."""
    raw_max, row_scale, shift, alpha = update_raw_max(raw_max, _row_max(scores), scale, RESCALE_THRESHOLD)
    probs = gl.exp2(scores * row_scale[:, None] - shift[:, None])
    return probs, raw_max, _add_probs(row_sum, alpha, probs), alpha


@constexpr_function
def _rescale_ptx(count):
    """Multiply `count` registers unless the whole warp's alphas are 1. A thread's 1st and 3rd lie in its two rows."""
    products = " ".join(f"mul.f32 ${i}, ${i}, ${2 * count + i};" for i in range(count))
    test = f"setp.neu.f32 p, ${2 * count}, 0f3F800000; setp.neu.or.f32 p, ${2 * count + 2}, 0f3F800000, p;"
    return f"{{ .reg .pred p; {test} vote.sync.any.pred p, p, -1; @!p bra.uni KEPT; {products} KEPT: }}"


@constexpr_function
def _tied_operands(count):
    return ",".join(["=f"] * count + [*map(str, range(count))] + ["f"] * count)


@jit
def rescale_acc(acc, alpha):
    """Multiply `acc` by each row's `alpha`. A warp whose rows all have 1 skips the work, which Gluon cannot say."""
    alpha = gl.convert_layout(alpha, gl.SliceLayout(1, acc.type.layout), True)[:, None]
    COUNT: gl.constexpr = acc.shape[1] // 2
    return gl.inline_asm_elementwise(_rescale_ptx(COUNT), _tied_operands(COUNT), [acc, alpha], gl.float32, False, COUNT)


@jit
def as_operand_a(probs, dtype: gl.constexpr, SIZE: gl.constexpr):
    """Round probs and view them as the register operand of a wgmma whose result is SIZE wide."""
    return gl.convert_layout(probs.to(dtype), gl.DotOperandLayout(0, mma_layout(SIZE), 2), True)


@jit
def finalize_wgmma(raw_max, row_sum, scale, SIZE: gl.constexpr):
    """Return the `Lse` after the last `softmax_step`, and the factor that normalises an accumulator SIZE wide."""
    BY_ROW: gl.constexpr = gl.SliceLayout(1, mma_layout(SIZE))
    raw_max, row_sum = gl.convert_layout(raw_max, BY_ROW), gl.convert_layout(gl.sum(row_sum, 1), BY_ROW)
    return finalize(gl.where(row_sum == 0, -math.inf, raw_max * scale), row_sum, None)
