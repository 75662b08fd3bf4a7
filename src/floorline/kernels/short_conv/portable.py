# mypy: allow-untyped-defs
"""The convolution in one pass. A sequence's first tile alone reads its state, and so may also write it."""

import triton
import triton.language as tl

from floorline.kernels.parts.dependent_launch import overlap_launches
from floorline.kernels.planning import ceil_div
from floorline.kernels.runtime.launch import Launch
from floorline.kernels.short_conv.plan import Args, Plan, Problem


@triton.jit
def _inputs(x, state, token, tokens, stride, mask, TAPS: tl.constexpr, FIRST: tl.constexpr):
    """Load these tokens' inputs. In the first tile, those before token 0 come from the state."""
    values = tl.load(x + token.to(tl.int64) * stride, mask & (token >= 0) & (token < tokens), 0.0)
    if FIRST:
        values = tl.where(token < 0, tl.load(state + TAPS + token, mask & (token < 0), 0.0), values)
    return values


@triton.jit
def _convolve(x, weight, state, token, tokens, stride, mask, TAPS: tl.constexpr, FIRST: tl.constexpr):
    total = 0.0
    for tap in tl.static_range(TAPS):
        values = _inputs(x, state, token + (tap + 1 - TAPS), tokens, stride, mask, TAPS, FIRST)
        total += values.to(tl.float32) * tl.load(weight + tap, mask, 0.0).to(tl.float32)
    return total * tl.sigmoid(total)


@triton.jit(do_not_specialize=["tokens", "tiles"])
def short_conv_kernel(
    x, weight, output, state, x_strides, state_stride, tokens, tiles,
    SIZE: tl.constexpr, TAPS: tl.constexpr, TOKENS: tl.constexpr, CHANNELS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    sequence, tile = (tl.program_id(0) // tiles).to(tl.int64), tl.program_id(0) % tiles
    token = tile * TOKENS + tl.arange(0, TOKENS)[:, None]
    channel = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    mask = channel < SIZE
    x += sequence * x_strides[0] + channel
    weight += channel * TAPS
    state += sequence * state_stride + channel * TAPS
    output += (sequence * tokens + token) * SIZE + channel
    overlap_launches(PDL)
    if tile == 0:
        tap = tl.arange(0, 4)[:, None]
        newest = _inputs(x, state, tokens - TAPS + tap, tokens, x_strides[1], mask & (tap < TAPS), TAPS, True)
        result = _convolve(x, weight, state, token, tokens, x_strides[1], mask, TAPS, True)
        tl.store(output, result, mask & (token < tokens))
        tl.debug_barrier()
        tl.store(state + tap, newest, mask & (tap < TAPS))
    else:
        result = _convolve(x, weight, state, token, tokens, x_strides[1], mask, TAPS, False)
        tl.store(output, result, mask & (token < tokens))


def launches(problem: Problem, plan: Plan, args: Args) -> list[Launch]:
    (batch, tokens, size), tiles = args.x.shape, ceil_div(problem.length, plan.tokens)
    tensors = (args.x, args.weight, args.output, args.state, args.x.strides[:2], args.state.strides[0])
    arguments = (*tensors, tokens, tiles, size, args.weight.shape[1], plan.tokens, plan.channels, plan.pdl)
    grid = (batch * tiles, ceil_div(size, plan.channels), 1)
    return [Launch(short_conv_kernel, grid, arguments, {"num_warps": plan.warps, "launch_pdl": plan.pdl})]
