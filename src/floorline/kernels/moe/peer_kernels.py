# mypy: allow-untyped-defs
"""What joins Humming's two GEMMs into a layer. A server has kernels of its own for these, each one pass over memory."""

import triton
import triton.language as tl


@triton.jit
def silu_and_mul(gate_up, hidden, inner, BLOCK: tl.constexpr):
    row, unit = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(gate_up + 2 * row * inner + unit, unit < inner).to(tl.float32)
    up = tl.load(gate_up + (2 * row + 1) * inner + unit, unit < inner).to(tl.float32)
    tl.store(hidden + row * inner + unit, gate * tl.sigmoid(gate) * up, unit < inner)


@triton.jit
def scatter_tokens(x, pair_rows, rows, width, TOP_K: tl.constexpr, BLOCK: tl.constexpr):
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + token * width + column, column < width)
    for slot in tl.static_range(TOP_K):
        tl.store(rows + tl.load(pair_rows + token * TOP_K + slot).to(tl.int64) * width + column, values, column < width)


@triton.jit
def weighted_sum(results, pair_rows, weights, out, width, TOP_K: tl.constexpr, BLOCK: tl.constexpr):
    """Without `pair_rows`, the results are in the order of the pairs."""
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for slot in tl.static_range(TOP_K):
        pair = token * TOP_K + slot
        row = pair if pair_rows is None else tl.load(pair_rows + pair).to(tl.int64)
        total += tl.load(weights + pair) * tl.load(results + row * width + column, column < width)
    tl.store(out + token * width + column, total, column < width)
