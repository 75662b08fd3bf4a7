# mypy: allow-untyped-defs, disable-error-code="assignment,misc,var-annotated"
"""The layer for a few tokens: two kernels of matrix-vector products, with no sort and no separate sum.

A CTA has eight units of one pair, or eight columns of one token. Its warps share out jobs, each of which is eight rows
of weights and a few chunks of 128 of K, loaded straight into the operands of `mma.sync`. Pairs run side by side, so the
weights of an expert that several share come from memory once.

One vector would fill only one of the MMA's eight columns. Here column j has the job's j-th chunk, and only its product
with the weights' j-th chunk is kept. A thread thus loads and reorders 32 activations a job, not 32 a chunk.
"""

from typing import Any

from floorline.kernels.grouped_gemm_fp8_fp4.hopper import fp4
from floorline.kernels.moe.plan import DIRECT, Args, Jobs, Plan, Problem, down_jobs, gate_up_jobs
from floorline.kernels.parts import ptx
from floorline.kernels.runtime.gluon import barrier, gl, griddep_launch_dependents, griddep_wait, jit
from floorline.kernels.runtime.launch import Launch

ROWS = gl.constexpr(DIRECT.columns)


@jit
def _load_weights(w, w_scale, first_group, GROUPS: gl.constexpr, CHUNKS: gl.constexpr):
    """Each lane of a quad takes one group of 32 from every chunk of the quad's row, which has GROUPS."""
    lane, codes, scales = ptx.thread_index() & 3, (), ()
    group = first_group + lane
    for i in gl.static_range(0, 4 * CHUNKS, 4):
        codes += (ptx.ld_global_v4(w + 16 * (group + i), (i + 4 <= GROUPS) | (lane + i < GROUPS), ".L1::no_allocate"),)
    for i in gl.static_range(0, 4 * CHUNKS, 4):
        scales += (gl.load(w_scale + group + i, (i + 4 <= GROUPS) | (lane + i < GROUPS), 0),)
    return codes, scales


@jit
def _load_group(activations, wanted):
    """Return 32 activations, or zeros, as operands B in `fp4.py`'s order."""
    b = ()
    for word in gl.static_range(4):
        x = ptx.ld_global_v4(activations + 8 * word, wanted, "")
        for pair in gl.static_range(4):
            b += (ptx.prmt(x[pair // 2], x[pair // 2 + 2], 0x7632 if pair % 2 else 0x5410),)
    return b


@jit
def _job(w, w_scale, row, vector, part, K: gl.constexpr, CHUNKS: gl.constexpr):
    """Return a lane's share of one part of its quad's row times the vector, which the kernel before may be writing.

    A ragged last part slides back over the one before it, so that only the vector needs a mask.
    """
    lane, total = ptx.thread_index() & 31, 0.0
    first = gl.maximum(gl.minimum(4 * CHUNKS * part, K // 32 - 4 * CHUNKS), 0)
    codes, scales = _load_weights(w, w_scale, row * (K // 32) + first, K // 32, CHUNKS)
    griddep_wait()
    group = first + lane
    b = _load_group(vector + 32 * group, (lane < 4 * CHUNKS) & (group >= 4 * CHUNKS * part) & (group < K // 32))
    for j in gl.static_range(0, CHUNKS, 2):  # chunks j and j + 1 are the MMA's upper and lower rows
        factors = fp4.to_factors(scales[j].to(gl.int32) + (scales[j + 1].to(gl.int32) << 16))
        acc = (gl.to_tensor(0.0),) * 4
        for word in gl.static_range(4):
            upper, lower = fp4.dequantize(codes[j][word], factors, 0), fp4.dequantize(codes[j + 1][word], factors, 1)
            acc = fp4.mma_k32(acc, upper, lower, b[4 * word : 4 * word + 4])
        total = gl.where((lane & 3) == j // 2, acc[0] + acc[3], total)
    return total * fp4.GAIN


@jit
def _share_sums(total):
    """Sum each quad's shares, and return the shared address of the results: eight floats for each of up to 8 warps."""
    TEXT: gl.constexpr = "{.shared .f32 sums[64]; mov.u32 $0, sums;}"
    sums, thread = gl.inline_asm_elementwise(TEXT, "=r", [], gl.int32, is_pure=False, pack=1), ptx.thread_index()
    total += ptx.shfl_xor(total, 1)
    total += ptx.shfl_xor(total, 2)
    ptx.st_shared_b32(sums + thread, total, (thread & 3) == 0)
    barrier()
    return sums


@jit
def _sum_of_warps(sums, FIRST: gl.constexpr, STEP: gl.constexpr):
    own, total = sums + 4 * ptx.thread_index(), 0.0
    for warp in gl.static_range(FIRST, gl.num_warps(), STEP):
        total += ptx.ld_shared_b32(own + 4 * ROWS * warp).to(gl.float32, bitcast=True)
    return total


@jit(do_not_specialize=["experts", "ids_stride", "bias_stride"])
def moe_gate_up_kernel(
    x, ids, w, w_scale, bias, workspace, experts, inner, x_stride, ids_stride, bias_stride, limit, alpha, up_offset,
    TOP_K: gl.constexpr, INTERLEAVED: gl.constexpr, K: gl.constexpr, CHUNKS: gl.constexpr, PARTS: gl.constexpr,
):  # fmt: skip
    """Write bf16 [pairs, I]. Even warps take the gate rows, and odd ones the up rows."""
    thread, warp, pair, first_unit = ptx.thread_index(), ptx.warp_index(), gl.program_id(0), gl.program_id(1) * ROWS
    token, unit = (pair // TOP_K).to(gl.int64), first_unit + (thread >> 2 & 7)
    row = 2 * unit + (warp & 1) if INTERLEAVED else unit + (warp & 1) * inner
    griddep_wait()
    griddep_launch_dependents()  # only now, since the next kernel reads the ids before it waits
    expert = gl.load(ids + token * ids_stride + pair % TOP_K).to(gl.int64)
    if (expert >= 0) & (expert < experts):
        offset = 0.0 if bias is None else gl.load(bias + expert * bias_stride + row, (warp < 2) & (thread % 4 == 0), 0)
        total = 0.0
        for part in range(warp >> 1, PARTS, gl.num_warps() // 2):
            total += _job(w, w_scale, expert * 2 * inner + row, x + token * x_stride, part, K, CHUNKS)
        sums = _share_sums(total + offset)
        if thread < ROWS:
            hidden = fp4.swiglu(_sum_of_warps(sums, 0, 2), _sum_of_warps(sums, 1, 2), limit, alpha, up_offset, 1.0)
            target = workspace.to(gl.pointer_type(gl.bfloat16)) + pair.to(gl.int64) * inner + first_unit + thread
            ptx.st_global_b16(target, hidden.to(gl.bfloat16))


@jit(do_not_specialize=["experts", "ids_stride", "weights_stride", "bias_stride", "out_stride"])
def moe_down_kernel(
    ids, weights, w, w_scale, bias, workspace, out, experts, width, ids_stride, weights_stride, bias_stride, out_stride,
    TOP_K: gl.constexpr, K: gl.constexpr, CHUNKS: gl.constexpr, PARTS: gl.constexpr,
):  # fmt: skip
    griddep_launch_dependents()
    thread, token, first_column = ptx.thread_index(), gl.program_id(0).to(gl.int64), gl.program_id(1) * ROWS
    column, total = first_column + (thread >> 2 & 7), 0.0
    for job in range(ptx.warp_index(), TOP_K * PARTS, gl.num_warps()):
        slot, part = job // PARTS, job % PARTS
        expert = gl.load(ids + token * ids_stride + slot).to(gl.int64)
        share = gl.load(weights + token * weights_stride + slot)
        if (expert >= 0) & (expert < experts):
            adds_bias = (part == 0) & (thread % 4 == 0)
            offset = 0.0 if bias is None else gl.load(bias + expert * bias_stride + column, adds_bias, 0)
            hidden = workspace.to(gl.pointer_type(gl.bfloat16)) + (token * TOP_K + slot) * K
            total += (_job(w, w_scale, expert * width + column, hidden, part, K, CHUNKS) + offset) * share
    sums = _share_sums(total)
    if thread < ROWS:
        griddep_wait()  # even if every id was skipped
        target = out + token * out_stride + first_column + thread
        ptx.st_global_b16(target, _sum_of_warps(sums, 0, 1).to(gl.bfloat16))


def launches(problem: Problem, plan: Plan, args: Args) -> list[Launch]:
    def launch(kernel: Any, vectors: int, outputs: int, arguments: tuple[Any, ...], each: Jobs) -> Launch:
        options = {"num_warps": each.warps, "maxnreg": 32 + 8 * max(each.chunks, 4), "launch_pdl": True}
        return Launch(kernel, (vectors, outputs // plan.columns, 1), (*arguments, each.chunks, each.parts), options)

    width, inner, top_k = problem.width, problem.inner, problem.top_k
    w13_bias_stride, w2_bias_stride = (bias.strides[0] if bias else 0 for bias in (args.w13_bias, args.w2_bias))
    tensors = (args.x, args.ids, args.w13, args.w13_scale, args.w13_bias, args.workspace)
    strides = (args.x.strides[0], args.ids.strides[0], w13_bias_stride)
    gate_up = (*tensors, problem.experts, inner, *strides, *args.activation, top_k, args.interleaved, width)
    down = (
        *(args.ids, args.weights, args.w2, args.w2_scale, args.w2_bias, args.workspace, args.out),
        *(problem.experts, width, args.ids.strides[0], args.weights.strides[0], w2_bias_stride, args.out.strides[0]),
        *(top_k, inner),
    )
    return [
        launch(moe_gate_up_kernel, problem.pairs, inner, gate_up, gate_up_jobs(problem)),
        launch(moe_down_kernel, problem.length, width, down, down_jobs(problem)),
    ]
