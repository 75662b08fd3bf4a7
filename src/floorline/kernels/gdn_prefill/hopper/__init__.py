# mypy: allow-untyped-defs
"""The chunked form, in steps of 32 tokens. A CTA takes some rows of one head's state through some tokens.

Only the state's pass is serial. One or two warpgroups of consumers do it with `wgmma`, while the rest of 16 warps, the
producers, load and solve the steps ahead, in pairs. With only 16 rows in bf16 the consumers use `narrow.py` instead.

    full[s]    a pair of producers arrives when a step and its solves are in stage s; the consumers wait
    empty[s]   each consumer warp arrives when it has left its output there; the stage's next pair of producers waits

A long sequence is cut into pieces, which takes three kernels. The first finds what each piece does to a state, the
second hands the state from piece to piece, and the third is the usual one, with a CTA for each piece.
"""

from typing import Any, NamedTuple

from floorline.kernels.gdn_prefill import addressing
from floorline.kernels.gdn_prefill.addressing import UNALIGNED, VARYING, arguments, slot_of
from floorline.kernels.gdn_prefill.hopper import instructions as op
from floorline.kernels.gdn_prefill.hopper import schedule, stages
from floorline.kernels.gdn_prefill.hopper.consumer import consumer, identity, load_state, store_state
from floorline.kernels.gdn_prefill.hopper.handover import CTAS, MATRIX, TILES, gdn_handover_kernel, store_m, summary_of
from floorline.kernels.gdn_prefill.hopper.producer import Tokens, prefetch, producer
from floorline.kernels.gdn_prefill.hopper.schedule import Batch
from floorline.kernels.gdn_prefill.hopper.stages import CHUNK, SIZE, Run, Shape, step_count, steps_between
from floorline.kernels.gdn_prefill.plan import Args, Cutting, Plan, Problem, cutting, halving, is_narrow
from floorline.kernels.parts import ptx
from floorline.kernels.parts.addressing import prefetch_l2
from floorline.kernels.runtime.gluon import gl, griddep_launch_dependents, griddep_wait, jit
from floorline.kernels.runtime.launch import Launch

_VARYING = (*VARYING, "piece", "longest_uncut", "tile_bits", "sort", "spares", "longest_unhalved")
_OPTIONS = {"num_warps": stages.WARPS, "maxnreg": 128}


class States(NamedTuple):
    """Pointers to the CTA's rows of the state that a sequence starts from, ends with and saves, or None."""

    given: Any
    new: Any
    saved: Any


@jit
def _place(tile_bits, HEADS: gl.constexpr):
    """Return the CTA's number among those of its head and rows, its head, its first row, and how many rows it has."""
    rest, rows = (gl.program_id(0) >> tile_bits).to(gl.uint32), gl.to_tensor(SIZE) >> tile_bits
    return (rest // HEADS).to(gl.int32), (rest % HEADS).to(gl.int32), gl.program_id(0) * rows & (SIZE - 1), rows


@jit
def _parameters(A_log, dt_bias, warp, S: gl.constexpr):
    """Start the producers' loads of a head's two. At uniform addresses ptxas would wait, to fill uniform registers."""
    zero, wanted = op.hidden_zero(ptx.thread_index()), warp >= S.consumers
    return gl.load(A_log + zero, wanted, 0), gl.load(dt_bias + zero, wanted, 0)


@jit
def _warp(S: gl.constexpr):
    """Number the warps so that the consumers, which come first, are the CTA's last. That is about 1% quicker."""
    return (ptx.warp_index() + S.consumers) % gl.num_warps()


@jit(do_not_specialize=_VARYING, do_not_specialize_on_alignment=UNALIGNED)
def gdn_summary_kernel(
    k, v, a, b, state, indices, k_stride, v_stride, a_stride, b_stride, state_stride, index_stride,
    A_log, dt_bias, cu_seqlens, workspace, tokens, sequences, num_slots, piece, longest_uncut,
    HEADS: gl.constexpr, GROUP: gl.constexpr, S: gl.constexpr,
):  # fmt: skip
    """Find Z or M, as `handover.py` defines them, of the piece that ends at a cut."""
    griddep_launch_dependents()
    number, head, first_row, rows = _place(8 // S.consumers - 1, HEADS)
    cut, finds_m, warp = number >> 1, (number & 1) == 1, _warp(S)
    parameters = _parameters(A_log + head, dt_bias + head, warp, S)
    batch = Batch(cu_seqlens, tokens, sequences, piece, longest_uncut)
    stages.set_up(warp, S)
    ptx.sync_cta()
    sequence = schedule.sequence_of_cut(batch, cut)
    if sequence >= 0:
        first, _ = schedule.bounds(batch, sequence)
        slot, valid = slot_of(sequence, indices, index_stride, num_slots)
        is_first, begin = first >= cut * piece, gl.maximum(first, cut * piece)
        end = gl.where(is_first & finds_m, begin, (cut + 1) * piece)  # with no tokens, the given state is copied
        run = Run(begin, end, end)
        if ptx.vote_all(warp < S.consumers):
            ptx.setmaxnreg_inc(S.consumer_registers)
            acc = identity(gl.where(finds_m & ~is_first, first_row, SIZE), warp)
            if state is not None and is_first:
                acc = load_state(state + slot * state_stride + (head * SIZE + first_row) * SIZE, warp, valid, S)
            acc = consumer(acc, gl.to_tensor(0), step_count(run), warp, rows, 1.0, S)
            target = summary_of(workspace, cut, head, HEADS) + (number & 1) * MATRIX + first_row * SIZE
            if finds_m & ~is_first:
                store_m(target, acc, warp)
            else:
                store_state(target, acc, warp, True, S)
        else:
            ptx.setmaxnreg_dec(S.producer_registers)
            inputs = Tokens(None, k + head // GROUP * SIZE, v + head * SIZE + first_row, a + head, b + head, None)
            strides = Tokens(None, k_stride, v_stride, a_stride, b_stride, None)
            producer(warp - S.consumers, run, inputs, strides, parameters, 1.0, rows, valid, ~finds_m, S)


@jit
def _holds_rows(warp, rows, S: gl.constexpr):
    return gl.to_tensor(True) if S.narrow else warp * 16 < rows


@jit
def _first_state(given, valid, workspace, work, head, first_row, warp, held, HEADS: gl.constexpr, S: gl.constexpr):
    """Return the state that a run starts from. That of a piece is in the workspace, once the hand-over has ended."""
    source, exists = summary_of(workspace, 0, head, HEADS), False
    if given is not None:
        source, exists = given, valid
    if work.is_cut:
        source = summary_of(workspace, work.cut, head, HEADS) + gl.where(work.is_first, MATRIX, 0) + first_row * SIZE
        griddep_wait()
    return load_state(source, warp, held & (work.is_cut | exists), S)


@jit
def _run_and_store(acc, states, work, valid, warp, rows, scale, IN_PLACE: gl.constexpr, S: gl.constexpr):
    """Take the consumers' state through the run, and store it where that is asked for."""
    held, steps = _holds_rows(warp, rows, S), step_count(work.run)
    if states.saved is None:
        acc = consumer(acc, gl.to_tensor(0), steps, warp, rows, scale, S)
    else:
        before = steps_between(work.run.first, work.run.middle)
        for part in range(1 + work.saves.to(gl.int32)):  # the steps before the saved state, and those after it
            acc = consumer(acc, part * before, gl.where(part == 0, before, steps), warp, rows, scale, S)
            store_state(states.saved, acc, warp, held & valid & work.saves & (part == 0), S)
    store_state(states.new, acc, warp, held & work.is_last & ((valid & (steps > 0)) | (not IN_PLACE)), S)


@jit(do_not_specialize=_VARYING, do_not_specialize_on_alignment=UNALIGNED)
def gdn_pipelined_kernel(
    q, k, v, a, b, state, indices, new_state, output,
    q_stride, k_stride, v_stride, a_stride, b_stride, state_stride, index_stride, new_state_stride, output_stride,
    A_log, dt_bias, cu_seqlens, tokens, sequences, num_slots, scale,
    HEADS: gl.constexpr, GROUP: gl.constexpr, IN_PLACE: gl.constexpr, save_at, saved_state, saved_stride,
    workspace, piece, longest_uncut, tile_bits, sort, spares, longest_unhalved, S: gl.constexpr,
):  # fmt: skip
    """Run each sequence up to its first cut or its end, and then the piece that starts at each cut."""
    CUTS: gl.constexpr = workspace is not None
    number, head, first_row, rows = _place(tile_bits, HEADS)
    warp, lane = _warp(S), ptx.thread_index() & 31
    parameters = _parameters(A_log + head, dt_bias + head, warp, S)
    q, k, a, b = q + head // GROUP * SIZE, k + head // GROUP * SIZE, a + head, b + head
    strides = Tokens(q_stride, k_stride, v_stride, a_stride, b_stride, output_stride)
    batch = Batch(cu_seqlens, tokens, sequences, piece, longest_uncut)
    sequence, cut = number, -1
    if CUTS:  # The cuts come last, so that pieces which wait for their state keep no whole sequence from an SM.
        cut = gl.maximum(number - sequences - spares, -1)
    elif sort == 0 and warp >= S.consumers:
        # While `cu_seqlens` is on its way, the CTAs between them fetch all the tokens of a short batch.
        if (warp == S.consumers) & (lane < 2):
            prefetch_l2(cu_seqlens + sequence + lane)
        if S.narrow:  # A head's eight CTAs take turns, and so reach eight times as far.
            start = (((warp - S.consumers) * sequences + sequence) * 8 + (gl.program_id(0) & 7)) * CHUNK
            prefetch(Tokens(q, k, v + head * SIZE, a, b, None), strides, start, tokens - start, SIZE, lane)
        else:
            start = (sequence * S.producers + warp - S.consumers) * CHUNK
            prefetch(Tokens(q, k, v + head * SIZE + first_row, a, b, None), strides, start, tokens - start, rows, lane)
    stages.set_up(warp, S)
    if sort != 0 and cut < 0:
        sequence, first_row, rows = schedule.longest_first(batch, number, first_row, rows, spares, longest_unhalved, S)
    else:
        if CUTS and cut >= 0:
            sequence = schedule.sequence_of_cut(batch, cut)
        ptx.sync_cta()
    if warp == S.consumers - 1:  # which has the least to do at first
        schedule.zero_unowned(batch, output, output_stride, HEADS * SIZE)

    if sequence >= 0:
        channel = head * SIZE + first_row
        slot, valid = slot_of(sequence, indices, index_stride, num_slots)
        if ptx.vote_all(warp >= S.consumers):
            ptx.setmaxnreg_dec(S.producer_registers)
            run = schedule.work_of(batch, sequence, cut, save_at, CUTS).run
            inputs = Tokens(q, k, v + channel, a, b, output + channel)
            producer(warp - S.consumers, run, inputs, strides, parameters, scale, rows, valid, True, S)
        elif (warp < 4) | (rows == SIZE):
            ptx.setmaxnreg_inc(S.consumer_registers)
            states = States(
                None if state is None else state + slot * state_stride + channel * SIZE,
                new_state + (slot if IN_PLACE else sequence.to(gl.int64)) * new_state_stride + channel * SIZE,
                None if save_at is None else saved_state + sequence.to(gl.int64) * saved_stride + channel * SIZE,
            )
            held, acc = _holds_rows(warp, rows, S), ptx.zeros(S.columns // 2)
            if state is not None and not CUTS:  # before the bounds, which it need not wait for
                acc = load_state(states.given, warp, valid & held, S)
            work = schedule.work_of(batch, sequence, cut, save_at, CUTS)
            if CUTS:
                acc = _first_state(states.given, valid, workspace, work, head, first_row, warp, held, HEADS, S)
            _run_and_store(acc, states, work, valid, warp, rows, scale, IN_PLACE, S)
    if CUTS and gl.program_id(0) == gl.num_programs(0) - 1:
        griddep_wait()  # Even if no sequence is cut, this kernel must not end before the other two.


def _shape(problem: Problem, args: Args, rows: int, output: bool) -> Any:
    consumers = 8 if rows == SIZE.value else 4
    return gl.constexpr(Shape(consumers, problem.fp16, args.qk_l2norm, output, is_narrow(problem, rows)))


def _before_the_pieces(problem: Problem, plan: Plan, args: Args, cut: Cutting) -> list[Launch]:
    """Return the launches that leave in the workspace the state at each cut."""
    heads, counts = problem.value_heads, (problem.length, problem.sequences)
    strided = (args.k, args.v, args.a, args.b, args.state, args.state_indices)
    summary = (
        *(*strided, *(meta.strides[0] if meta else 0 for meta in strided), args.A_log, args.dt_bias, args.cu_seqlens),
        *(args.workspace, *counts, args.state.shape[0] if args.state else 0, cut.piece, cut.longest_uncut),
        *(heads, heads // args.q.shape[1], _shape(problem, args, plan.summary_rows, False)),
    )
    handover = (args.workspace, args.cu_seqlens, *counts, cut.piece, cut.longest_uncut, heads)
    handover_options = {"num_warps": TILES.value, "maxnreg": 255, "launch_pdl": True}
    return [
        Launch(gdn_summary_kernel, (2 * cut.cuts * heads * SIZE.value // plan.summary_rows, 1, 1), summary, _OPTIONS),
        Launch(gdn_handover_kernel, (cut.sequences * heads * CTAS.value, 1, 1), handover, handover_options),
    ]


def launches(problem: Problem, plan: Plan, args: Args) -> list[Launch]:
    if not problem.sequences:
        return addressing.without_sequences(problem, args)
    cut, halved, tiles = cutting(problem, plan), halving(problem, plan), SIZE.value // plan.rows
    values = (
        *(*arguments(problem, args), args.workspace if cut.cuts else None, cut.piece, cut.longest_uncut),
        *(tiles.bit_length() - 1, int(plan.longest_first), *halved, _shape(problem, args, plan.rows, True)),
    )
    grid = ((cut.cuts + halved.spares + problem.sequences) * problem.value_heads * tiles, 1, 1)
    pipelined = Launch(gdn_pipelined_kernel, grid, values, _OPTIONS | {"launch_pdl": cut.cuts > 0})
    return [*_before_the_pieces(problem, plan, args, cut), pipelined] if cut.cuts else [pipelined]
