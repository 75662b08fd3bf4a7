# mypy: allow-untyped-defs
"""The layer for a few tokens: two kernels of matrix-vector products, with no sort and no separate sum.

A CTA has eight units of one pair, or eight columns of one token. Its warps share out jobs, each of which is eight rows
of weights and up to 1024 of K, loaded straight into the operands of `mma.sync`. Pairs that share an expert run side by
side, so its weights come from memory once.

One vector would fill only one of the MMA's eight columns. Here column j has the job's j-th chunk of 128, and only its
product with the weights' j-th chunk is kept. A thread thus loads and reorders 32 activations a job, not 32 a chunk.
"""

from floorline.kernels.grouped_gemm_fp8_fp4.hopper import fp4
from floorline.kernels.moe.plan import DIRECT_ROWS, Args, Plan, Problem, jobs
from floorline.kernels.parts import ptx
from floorline.kernels.runtime.gluon import barrier, gl, griddep_launch_dependents, griddep_wait, jit
from floorline.kernels.runtime.launch import Launch

ROWS = gl.constexpr(DIRECT_ROWS)


@jit
def _first_group(part, K: gl.constexpr, CHUNKS: gl.constexpr):
    """A ragged last job slides back over the one before it, so that only the vector needs a mask."""
    return gl.maximum(gl.minimum(4 * CHUNKS * part, K // 32 - 4 * CHUNKS), 0)


@jit
def _load_weights(w, w_scale, row, part, K: gl.constexpr, CHUNKS: gl.constexpr):
    """Start loading a job. Each lane of a quad takes one group of 32 from every chunk of the quad's row."""
    lane, codes, scales = ptx.thread_index() & 3, (), ()
    group = row * (K // 32) + (_first_group(part, K, CHUNKS) + lane)
    for i in gl.static_range(0, 4 * CHUNKS, 4):
        codes += (
            ptx.ld_global_v4(w + 16 * (group + i), (i + 4 <= K // 32) | (lane + i < K // 32), ".L1::no_allocate"),
        )
    for i in gl.static_range(0, 4 * CHUNKS, 4):
        scales += (gl.load(w_scale + group + i, (i + 4 <= K // 32) | (lane + i < K // 32), 0),)
    return codes, scales


@jit
def _load_vector(vector, part, K: gl.constexpr, CHUNKS: gl.constexpr):
    """Return operand B: a lane's group of the vector, in `fp4.py`'s order."""
    lane, b = ptx.thread_index() & 31, ()
    group = _first_group(part, K, CHUNKS) + lane
    wanted = (lane < 4 * CHUNKS) & (group >= 4 * CHUNKS * part) & (group < K // 32)
    for word in gl.static_range(4):
        x = ptx.ld_global_v4(vector + 32 * group + 8 * word, wanted, "")
        for pair in gl.static_range(4):
            b += (ptx.prmt(x[pair // 2], x[pair // 2 + 2], 0x7632 if pair % 2 else 0x5410),)
    return b


@jit
def _multiply(job, b):
    """Return a lane's part of its quad's row times the vector, over `fp4.GAIN`."""
    codes, scales, total = job[0], job[1], 0.0
    for j in gl.static_range(len(codes) // 2):  # chunks 2j and 2j + 1 are the upper and the lower rows
        factors = fp4.to_factors(scales[2 * j].to(gl.int32) + (scales[2 * j + 1].to(gl.int32) << 16))
        acc = (gl.to_tensor(0.0),) * 4
        for word in gl.static_range(4):
            upper, lower = (
                fp4.dequantize(codes[2 * j][word], factors, 0),
                fp4.dequantize(codes[2 * j + 1][word], factors, 1),
            )
            for i in gl.static_range(0, 4, 2):
                a = (upper[i], lower[i], upper[i + 1], lower[i + 1])
                acc = ptx.mma_m16n8k16(a, (b[4 * word + i], b[4 * word + i + 1]), acc)
        total = gl.where((ptx.thread_index() & 3) == j, acc[0] + acc[3], total)
    return total


@jit
def _add_job(
    totals, w, w_scale, row, ROW_STEP: gl.constexpr, vector, share, part, K: gl.constexpr, CHUNKS: gl.constexpr
):
    following, sums = _load_weights(w, w_scale, row, part, K, CHUNKS), ()
    griddep_wait()
    b = _load_vector(vector, part, K, CHUNKS)
    for block in gl.static_range(len(totals)):
        job = following
        if block + 1 < len(totals):
            following = _load_weights(w, w_scale, row + (block + 1) * ROW_STEP, part, K, CHUNKS)
        sums += (totals[block] + _multiply(job, b) * fp4.GAIN * share,)
    return sums


@jit
def _share_sums(sums, totals):
    """Sum each quad's parts, and put the results where `_sum_of_warps` finds them."""
    thread = ptx.thread_index()
    for block in gl.static_range(len(totals)):
        total = totals[block] + ptx.shfl_xor(totals[block], 1)
        total += ptx.shfl_xor(total, 2)
        ptx.st_shared_b32(sums + 4 * (thread & ~31) + (thread & 31) + 4 * ROWS * block, total, (thread & 3) == 0)
    barrier()


@jit
def _sum_of_warps(sums, FIRST: gl.constexpr, STEP: gl.constexpr):
    own, total = sums + 4 * ptx.thread_index(), 0.0
    for warp in gl.static_range(FIRST, gl.num_warps(), STEP):
        total += ptx.ld_shared_b32(own + 128 * warp).to(gl.float32, bitcast=True)
    return total


@jit
def _new_sums():
    """Return the shared address of a float for each of up to 512 threads."""
    TEXT: gl.constexpr = "{.shared .f32 sums[512]; mov.u32 $0, sums;}"
    return gl.inline_asm_elementwise(TEXT, "=r", [], gl.int32, is_pure=False, pack=1)


@jit(do_not_specialize=["experts", "ids_stride", "bias_stride"])
def moe_gate_up_kernel(
    x, ids, w, w_scale, bias, workspace, experts, inner, x_stride, ids_stride, bias_stride, limit, alpha, up_offset,
    TOP_K: gl.constexpr, INTERLEAVED: gl.constexpr, K: gl.constexpr, CHUNKS: gl.constexpr, PARTS: gl.constexpr,
    BLOCKS: gl.constexpr,
):  # fmt: skip
    """Write bf16 [pairs, I]. Even warps take the gate rows, and odd ones the up rows."""
    STEP: gl.constexpr = 2 if INTERLEAVED else 1
    sums, thread, warp = _new_sums(), ptx.thread_index(), ptx.warp_index()
    pair, first_unit, to_up = gl.program_id(0), gl.program_id(1) * (BLOCKS * ROWS), 1 if INTERLEAVED else inner
    token, row = (pair // TOP_K).to(gl.int64), STEP * (first_unit + (thread >> 2 & 7)) + (warp & 1) * to_up
    griddep_wait()
    griddep_launch_dependents()  # only now, since the next kernel reads the ids before it waits
    expert = gl.load(ids + token * ids_stride + pair % TOP_K).to(gl.int64)
    if (expert >= 0) & (expert < experts):
        if bias is not None:
            own_bias = bias + expert * bias_stride + STEP * (first_unit + thread)
            biases = (gl.load(own_bias, thread < BLOCKS * ROWS), gl.load(own_bias + to_up, thread < BLOCKS * ROWS))
        totals = (gl.to_tensor(0.0),) * BLOCKS
        for part in range(warp >> 1, PARTS, gl.num_warps() // 2):
            totals = _add_job(
                totals, w, w_scale, expert * 2 * inner + row, STEP * ROWS, x + token * x_stride, 1.0, part, K, CHUNKS
            )
        _share_sums(sums, totals)
        if warp == 0:
            gate, up = _sum_of_warps(sums, 0, 2), _sum_of_warps(sums, 1, 2)
            if bias is not None:
                gate, up = gate + biases[0].to(gl.float32), up + biases[1].to(gl.float32)
            hidden = fp4.swiglu(gate, up, limit, alpha, up_offset, 1.0)
            target = workspace.to(gl.pointer_type(gl.bfloat16)) + pair.to(gl.int64) * inner + first_unit + thread
            ptx.st_global_b16(target, hidden.to(gl.bfloat16), thread < BLOCKS * ROWS)


@jit(do_not_specialize=["experts", "ids_stride", "weights_stride", "bias_stride", "out_stride"])
def moe_down_kernel(
    ids, weights, w, w_scale, bias, workspace, out, experts, width, ids_stride, weights_stride, bias_stride, out_stride,
    TOP_K: gl.constexpr, K: gl.constexpr, CHUNKS: gl.constexpr, PARTS: gl.constexpr, BLOCKS: gl.constexpr,
    PREFETCH: gl.constexpr,
):  # fmt: skip
    griddep_launch_dependents()
    sums, thread, warp = _new_sums(), ptx.thread_index(), ptx.warp_index()
    token, first_column = gl.program_id(0).to(gl.int64), gl.program_id(1) * (BLOCKS * ROWS)
    column, totals, offset = first_column + (thread >> 2 & 7), (gl.to_tensor(0.0),) * BLOCKS, 0.0
    if PREFETCH:
        if thread < TOP_K:
            ahead = gl.load(ids + token * ids_stride + thread).to(gl.int64)
            if (ahead >= 0) & (ahead < experts):
                gl.inline_asm_elementwise(
                    "cp.async.bulk.prefetch.L2.global [$1], $2; // $0",
                    "=r,l,r",
                    [w + (ahead * width + first_column) * (K // 2), BLOCKS * ROWS * K // 2],
                    gl.int32,
                    False,
                    1,
                )
        ptx.sync_warp()
    for job in range(warp, TOP_K * PARTS, gl.num_warps()):
        slot, part = job // PARTS, job % PARTS
        expert = gl.load(ids + token * ids_stride + slot).to(gl.int64)
        share = gl.load(weights + token * weights_stride + slot).to(gl.float32)
        if (expert >= 0) & (expert < experts):
            if bias is not None:  # lane j of a quad brings that of block j
                wanted = (part == 0) & ((thread & 3) < BLOCKS)
                own_bias = gl.load(bias + expert * bias_stride + column + ROWS * (thread & 3), wanted, 0.0)
            hidden = workspace.to(gl.pointer_type(gl.bfloat16)) + (token * TOP_K + slot) * K
            totals = _add_job(totals, w, w_scale, expert * width + column, ROWS, hidden, share, part, K, CHUNKS)
            if bias is not None:
                offset += share * own_bias.to(gl.float32)
    if bias is not None:
        biased = ()
        for block in gl.static_range(BLOCKS):
            biased += (totals[block] + gl.where((thread & 3) == block, offset, 0.0),)
        totals = biased
    _share_sums(sums, totals)
    if warp == 0:
        griddep_wait()
        target = out + token * out_stride + first_column + thread
        ptx.st_global_b16(target, _sum_of_warps(sums, 0, 1).to(gl.bfloat16), thread < BLOCKS * ROWS)


TUNE = {}


def launches(problem: Problem, plan: Plan, args: Args) -> list[Launch]:
    width, inner, top_k = problem.width, problem.inner, problem.top_k
    first, second = TUNE.get("first") or jobs(width, 2), TUNE.get("second") or jobs(inner, top_k)
    bias_strides = [bias.strides[0] if bias else 0 for bias in (args.w13_bias, args.w2_bias)]
    tensors = (args.x, args.ids, args.w13, args.w13_scale, args.w13_bias, args.workspace)
    sizes = (problem.experts, inner, args.x.strides[0], args.ids.strides[0], bias_strides[0])
    gate_up = (
        *tensors,
        *sizes,
        *args.activation,
        top_k,
        args.interleaved,
        width,
        first.chunks,
        first.parts,
        first.blocks,
    )
    tensors = (args.ids, args.weights, args.w2, args.w2_scale, args.w2_bias, args.workspace, args.out)
    strides = (args.ids.strides[0], args.weights.strides[0], bias_strides[1], args.out.strides[0])
    down = (
        *tensors,
        problem.experts,
        width,
        *strides,
        top_k,
        inner,
        second.chunks,
        second.parts,
        second.blocks,
        TUNE.get("pf", False),
    )
    return [
        Launch(
            kernel,
            (vectors, outputs // (DIRECT_ROWS * each.blocks), 1),
            arguments,
            {"num_warps": each.warps, "launch_pdl": True, "maxnreg": each.registers},
        )
        for kernel, vectors, outputs, arguments, each in (
            (moe_gate_up_kernel, problem.pairs, inner, gate_up, first),
            (moe_down_kernel, problem.length, width, down, second),
        )
    ][TUNE.get("from", 0) : TUNE.get("to", 2)]
