# mypy: allow-untyped-defs
"""What the portable and Gluon kernels share: a sequence's bounds, slot, saved token and gates, and the arguments."""

from typing import Any

import triton
import triton.language as tl

from floorline.kernels.gdn_prefill.plan import Args, Problem
from floorline.kernels.parts.gdn_gates import log_decay
from floorline.kernels.parts.softmax import LOG2_E
from floorline.kernels.runtime.launch import Launch

VARYING = ("tokens", "sequences", "num_slots", "a_stride", "b_stride", "index_stride")
UNALIGNED = ("A_log", "a", "dt_bias", "b", "cu_seqlens", "indices", "save_at")
# Beyond this beta |k|^2, tokens go one by one in fp32. Towards 2 a write only mirrors the state, and no error fades.
STRONGEST_WRITE = tl.constexpr(1.5)
ZEROS = tl.constexpr(1024)  # elements in one store of `zero_unowned`


@triton.jit
def seq_start(cu_seqlens, sequence, tokens):
    return tl.minimum(tl.maximum(tl.load(cu_seqlens + sequence), 0), tokens).to(tl.int32)


@triton.jit
def slot_of(sequence, indices, index_stride, num_slots):
    """Return the slot of the sequence's state, and whether that is valid. If it is not, the sequence is padding."""
    slot = sequence.to(tl.int64)
    valid = slot >= 0
    if indices is not None:
        slot = tl.load(indices + slot * index_stride).to(tl.int64)
        valid = (slot >= 0) & (slot < num_slots)
    return slot, valid


@triton.jit
def save_point(save_at, sequence, first, end):
    """Return the token before which the sequence's state is saved, from `first` to `end`, or -1 if it is not."""
    count = tl.load(save_at + sequence)
    return tl.where((count >= 0) & (count <= tl.maximum(end - first, 0)), first + count.to(tl.int32), -1)


@triton.jit
def gates(a, b, A_log, dt_bias, mask):
    """Return each token's g, the log2 of its decay, and its beta. Both are 0 outside `mask`, which changes nothing.

    Decays between tokens are differences of a cumulative sum. So g stops at -80, or one huge term would round away
    those that follow it.
    """
    g = log_decay(a, A_log, dt_bias) * LOG2_E
    beta = 1.0 / (1.0 + tl.exp(-b.to(tl.float32)))
    return tl.where(mask, tl.where(g < -80.0, -80.0, g), 0.0), tl.where(mask, beta, 0.0)


@triton.jit
def zero_unowned(output, stride, cu_seqlens, tokens, sequences, lane, WIDTH: tl.constexpr):
    """Zero this program's share of the output rows before the first sequence and after the last. `lane` is 0..ZEROS."""
    first, end = seq_start(cu_seqlens, 0, tokens), seq_start(cu_seqlens, sequences, tokens)
    if (first > 0) | (end < tokens):
        for base in range(0, sequences, ZEROS):  # `cu_seqlens` that is padded with zeros must not wipe the results
            end = tl.maximum(end, tl.max(seq_start(cu_seqlens, tl.minimum(base + lane, sequences), tokens), 0))
        for i in range(tl.program_id(0), first + tokens - end, tl.num_programs(0)):
            row = output + tl.where(i < first, i, i - first + end).to(tl.int64) * stride
            for column in range(0, WIDTH, ZEROS):
                tl.store(row + column + lane, 0.0, column + lane < WIDTH)


@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["cu_seqlens"])
def gdn_zero_kernel(output, stride, cu_seqlens, tokens, WIDTH: tl.constexpr):
    zero_unowned(output, stride, cu_seqlens, tokens, 0, tl.arange(0, ZEROS), WIDTH)


def without_sequences(problem: Problem, args: Args) -> list[Launch]:
    """Return the launches of a call with no sequences, and so with no program of the other kernels."""
    width = problem.value_heads * problem.value_size
    arguments = (args.output, args.output.strides[0], args.cu_seqlens, problem.length, width)
    return [Launch(gdn_zero_kernel, (problem.length, 1, 1), arguments, {"num_warps": 4})]


def scale_of(problem: Problem, args: Args) -> float:
    return float(args.scale or problem.key_size**-0.5)


def arguments(problem: Problem, args: Args) -> tuple[Any, ...]:
    """Return the kernels' parameters from `q` to `saved_stride`."""
    strided = (args.q, args.k, args.v, args.a, args.b, args.state, args.state_indices, args.new_state, args.output)
    return (
        *(*strided, *(meta.strides[0] if meta else 0 for meta in strided), args.A_log, args.dt_bias, args.cu_seqlens),
        *(problem.length, problem.sequences, args.state.shape[0] if args.state else 0, scale_of(problem, args)),
        *(problem.value_heads, problem.value_heads // args.q.shape[1], args.inplace),
        *(args.save_at, args.saved_state, args.saved_state.strides[0] if args.saved_state else 0),
    )
