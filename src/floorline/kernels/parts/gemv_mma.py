# mypy: allow-untyped-defs, disable-error-code="assignment"
"""The SM90 kernel for a few tokens, behind `gemm` and the fused GEMVs. It streams the weights once, at DRAM's rate.

A program takes 16 rows of weights, and its warps share out K. Each thread loads 16 bytes at a time straight into the
operands of `mma.sync`: the order of k within a product is free, so long as both operands have the same. The tokens come
through L1, which the weights pass by. Programs are short and start in order, so DRAM is read nearly in sequence.

The next kernel may start as soon as this one's last programs have. If its caller says that the weights are constant, it
loads their first 64 KiB an SM before it waits, and DRAM stays busy between the two. A prefetch into L2 gains nothing.
"""

from floorline.kernels.parts import ptx, ptx_gemm
from floorline.kernels.parts.projection import Projection, find_matrix, gain, load_bias, swiglu
from floorline.kernels.parts.ptx_gemm import mma, type_name, unpack
from floorline.kernels.planning import ceil_div
from floorline.kernels.runtime.gluon import gl, griddep_launch_dependents, griddep_wait, jit
from floorline.kernels.runtime.launch import Launch

LOADS = gl.constexpr(4)  # of a thread from a row, in a step. Two and eight are 4 to 13% slower
STEP_BYTES = gl.constexpr(64 * LOADS.value)  # of a row, for one warp
STREAMED, KEPT = gl.constexpr(".L1::no_allocate.L2::256B"), gl.constexpr(".L1::evict_last")
PITCH = gl.constexpr(20)  # words of a token's sums in shared memory: 16 rows', then its squares'


@jit
def _load(address, OFFSET: gl.constexpr, room, HINTS: gl.constexpr):
    """Load 16 bytes. If `room` is given, they are zeros unless it exceeds OFFSET."""
    TEXT: gl.constexpr = "ld.global" + HINTS + ".v4.b32 {$0, $1, $2, $3}, [$4 + $5];"
    if room is None:
        return ptx._asm_x4(TEXT, "l,n", [address, OFFSET], ptx._WORDS)
    else:
        ZEROS: gl.constexpr = "mov.b32 $0, 0; mov.b32 $1, 0; mov.b32 $2, 0; mov.b32 $3, 0; @$6 "
        return ptx._asm_x4(ZEROS + TEXT, "l,n,b", [address, OFFSET, room > OFFSET], ptx._WORDS)


@jit
def _load_rows(rows, start, end, HINTS: gl.constexpr):
    """Return a thread's part of one step of some rows, as `[load][row]`. Offsets are in bytes."""
    loaded = ()
    for i in gl.static_range(LOADS):
        of_rows = ()
        for row in gl.static_range(len(rows)):
            if end is None:
                of_rows += (_load(rows[row] + start, 64 * i, None, HINTS),)
            else:
                of_rows += (_load(rows[row] + start, 64 * i, end - start, HINTS),)
        loaded += (of_rows,)
    return loaded


@jit
def _load_gains(g, start, end):
    """Return the gain's words that go with `_load_rows`: four for each load, or in fp32 eight."""
    SCALE: gl.constexpr = g.dtype.element_ty.primitive_bitwidth // 16
    address, loaded = g.to(gl.int64) + SCALE * (start + 16 * (ptx.thread_index() & 3)), ()
    for i in gl.static_range(LOADS):
        words = ()
        for half in gl.static_range(SCALE):
            if end is None:
                words += _load(address, 64 * SCALE * i + 16 * half, None, KEPT)
            else:
                words += _load(address, 64 * SCALE * i + 16 * half, SCALE * (end - start), KEPT)
        loaded += (words,)
    return loaded


@jit
def _product(upper, lower, tokens, acc, DTYPE: gl.constexpr):
    """Add 32 of K, of which a thread has four words from each of two rows and from one token."""
    for j in gl.static_range(0, 4, 2):
        acc = mma(
            (upper[j], lower[j], upper[j + 1], lower[j + 1]), tokens[j : j + 2], acc, "m16n8k16", type_name(DTYPE)
        )
    return acc


@jit
def _product_with_gains(upper, lower, tokens, gains, acc, g, DTYPE: gl.constexpr, OFFSET: gl.constexpr):
    G_DTYPE: gl.constexpr = g.dtype.element_ty
    if gl.bfloat16 == DTYPE and gl.bfloat16 == G_DTYPE and (OFFSET == 0 or OFFSET == 1):
        scaled = ()
        for j in gl.static_range(4):
            scaled += (ptx.fma_bf16x2(tokens[j], gains[j], tokens[j] if OFFSET == 1 else 0),)
        acc = _product(upper, lower, scaled, acc, DTYPE)
    else:  # as TF32: x * g can overflow fp16, and finding the norm first would hold up the weights
        for j in gl.static_range(4):
            if gl.float32 == G_DTYPE:
                pair = gains[2 * j].to(gl.float32, bitcast=True), gains[2 * j + 1].to(gl.float32, bitcast=True)
            else:
                pair = unpack(gains[j], G_DTYPE)
            x, a, b = unpack(tokens[j], DTYPE), unpack(upper[j], DTYPE), unpack(lower[j], DTYPE)
            scaled = x[0] * gain(pair[0], OFFSET), x[1] * gain(pair[1], OFFSET)
            acc = mma((a[0], b[0], a[1], b[1]), scaled, acc, "m16n8k8", "tf32")
    return acc


@jit
def _sum_at(warp, token, row, TOKENS: gl.constexpr):
    return ptx.shared_base() + 4 * ((warp * TOKENS + token) * PITCH + row)


@jit
def _total(token, row, TOKENS: gl.constexpr):
    total = ptx.ld_shared_b32(_sum_at(0, token, row, TOKENS)).to(gl.float32, bitcast=True)
    for warp in gl.static_range(1, gl.num_warps()):
        total += ptx.ld_shared_b32(_sum_at(warp, token, row, TOKENS)).to(gl.float32, bitcast=True)
    return total


@jit(do_not_specialize=["M", "K"])
def gemv_mma_kernel(
    x, g, w0, w1, w2, w3, b0, b1, b2, b3, up, residual, output, eps, M, x_stride, up_stride, residual_stride,
    output_stride, strides, sizes, K, OFFSET: gl.constexpr,
    TOKENS: gl.constexpr, RAGGED: gl.constexpr, CONSTANT_WEIGHTS: gl.constexpr,
):  # fmt: skip
    DTYPE: gl.constexpr = x.dtype.element_ty
    WARPS: gl.constexpr = gl.num_warps()
    FEATURES: gl.constexpr = 16 if up is None else 8
    smem = ptx_gemm.allocate_shared(4 * WARPS * TOKENS * PITCH + 128)
    thread, warp = ptx.thread_index(), ptx.warp_index()
    group, within = thread >> 2 & 7, 16 * (thread & 3)
    matrix, stride, size, first, column = find_matrix(gl.program_id(0), (w0, w1, w2, w3), strides, sizes, FEATURES)
    row = gl.minimum(first + group, size - 1).to(gl.int64)  # past a matrix's end, its last row stands in
    if up is None:
        second = matrix + gl.minimum(first + group + 8, size - 1).to(gl.int64) * stride
    else:
        second = up + row * up_stride
    weight_rows = (matrix + row * stride).to(gl.int64) + within, second.to(gl.int64) + within
    end = 2 * K - within if RAGGED else None
    first_start = gl.where(STEP_BYTES * warp < 2 * K, STEP_BYTES * warp, 0)  # a warp with no step loads in vain
    if not CONSTANT_WEIGHTS:
        griddep_wait()
    weights = _load_rows(weight_rows, first_start, end, STREAMED)
    griddep_launch_dependents()
    if CONSTANT_WEIGHTS:
        griddep_wait()

    zero, first_token, token_rows, sums, squares = gl.to_tensor(0.0), gl.program_id(1) * TOKENS, (), (), ()
    for block in gl.static_range(TOKENS // 8):
        token = gl.minimum(first_token + 8 * block + group, M - 1)
        token_rows += ((x + token.to(gl.int64) * x_stride).to(gl.int64) + within,)
        sums += ((zero, zero, zero, zero),)
        squares += ((zero, zero, zero, zero),)
    # A thread stores one feature of every APART-th token. Its addends come now, to spare the end a trip to memory.
    APART: gl.constexpr = min(32 * WARPS // FEATURES, TOKENS)
    feature, my_token = thread % FEATURES, thread // FEATURES
    tokens_left = gl.where((first + feature < size) & (my_token < TOKENS), M - first_token - my_token, 0)
    column += first + feature
    bias, residuals = load_bias((b0, b1, b2, b3), column, sizes), ()
    if residual is not None:
        for i in gl.static_range(0, TOKENS, APART):
            at = residual + (first_token + my_token + i).to(gl.int64) * residual_stride + column
            residuals += (gl.load(at, i < tokens_left, 0.0),)

    for start in range(STEP_BYTES * warp, 2 * K, STEP_BYTES * WARPS):
        tokens = _load_rows(token_rows, start, end, KEPT)
        if g is not None:
            gains = _load_gains(g, start, end)
        for i in gl.static_range(LOADS):
            new_sums, new_squares = (), ()
            for block in gl.static_range(TOKENS // 8):
                upper, lower, v = weights[i][0], weights[i][1], tokens[i][block]
                if g is None:
                    new_sums += (_product(upper, lower, v, sums[block], DTYPE),)
                else:  # the squares are the diagonal of the tokens' product with themselves
                    new_squares += (_product(v, v, v, squares[block], DTYPE),)
                    new_sums += (_product_with_gains(upper, lower, v, gains[i], sums[block], g, DTYPE, OFFSET),)
            sums = new_sums
            if g is not None:
                squares = new_squares
        if start + STEP_BYTES * WARPS < 2 * K:
            weights = _load_rows(weight_rows, start + STEP_BYTES * WARPS, end, STREAMED)

    for block in gl.static_range(TOKENS // 8):
        for j in gl.static_range(4):
            at = _sum_at(warp, 8 * block + 2 * (thread & 3) + j % 2, group + j // 2 * 8, TOKENS)
            ptx.st_shared_b32(at, sums[block][j])
        if g is not None:
            square = gl.where((group & 1) == 0, squares[block][0], squares[block][1])
            ptx.st_shared_b32(_sum_at(warp, 8 * block + group, 16, TOKENS), square, (thread & 3) == group >> 1)
    ptx.sync_cta()
    for i in gl.static_range(0, TOKENS, APART):
        if i < tokens_left:
            rstd = 1.0 if g is None else gl.rsqrt(_total(my_token + i, 16, TOKENS) / K + eps)
            result = _total(my_token + i, feature, TOKENS) * rstd + bias
            if up is not None:
                result = swiglu(result, _total(my_token + i, 8 + feature, TOKENS) * rstd)
            if residual is not None:
                result += residuals[i // APART].to(gl.float32)
            target = output + (first_token + my_token + i).to(gl.int64) * output_stride + column
            ptx.st_global_b16(target, result.to(DTYPE))
    smem._keep_alive()


def launch(call: Projection, tokens: int, warps: int) -> Launch:
    """Launch programs of 8 or 16 tokens. K, and the strides of all but the result and addends, are multiples of 8."""
    m, k = call.x.shape
    grid = (call.feature_tiles(8 if call.up else 16), ceil_div(m, tokens), 1)
    arguments = (*call.arguments(), tokens, 2 * k % STEP_BYTES.value != 0, call.constant_weights)
    options = {"num_warps": warps, "launch_pdl": True, "maxnreg": 128}
    if tokens == 16 and call.g and call.g.dtype.itemsize == 4:  # an fp32 gain takes 16 registers more
        options |= {"num_warps": 4, "maxnreg": 168}
    return Launch(gemv_mma_kernel, grid, arguments, options)
