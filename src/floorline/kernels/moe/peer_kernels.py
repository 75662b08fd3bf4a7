# mypy: allow-untyped-defs
"""Kernels around the peers' own. Those that join Humming's two GEMMs into a layer each make one pass over memory, as a
server's do."""

import torch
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


@triton.jit
def _swizzle_values(codes, words, row_bytes):
    """A word holds bytes 4 apart from rows 8 apart, with each code's bits where a shift and a mask make it a bf16."""
    i = tl.program_id(0).to(tl.int64) * 256 + tl.arange(0, 256)
    line, place = i // row_bytes, i % row_bytes
    row, byte = line // 4 * 16 + line % 4 * 2 + place // 16 % 2, place // 32 * 32 + place % 4 * 8 + place // 4 % 4
    word = tl.zeros((256,), tl.uint32)
    for j in tl.static_range(4):
        both = tl.load(codes + (row + j % 2 * 8) * row_bytes + byte + j // 2 * 4).to(tl.uint32)
        both = both & 15 | both >> 4 << 16
        if j < 3:
            word |= ((both & 0x80008) << 12 | (both & 0x70007) << 6) >> 3 * j
        else:
            word |= (both & 0x80008) << 11 | (both & 0x60006) << 9 | (both & 0x10001) << 13
    tl.store(words + i, word.to(tl.int32, bitcast=True))


def to_hopper_value_layout(codes: torch.Tensor) -> torch.Tensor:
    """Repack [E, N, K / 2] as triton_kernels' `HopperMXValueLayout` does, but in one pass where that makes some 70."""
    codes = torch.nn.functional.pad(codes, (0, -codes.shape[2] % 64, 0, -codes.shape[1] % 64)).contiguous()
    words = codes.new_empty(len(codes), codes.shape[1] // 4, codes.shape[2], dtype=torch.int32)
    _swizzle_values[(words.numel() // 256,)](codes, words, codes.shape[2])
    return words.view(torch.uint8)
