# mypy: allow-untyped-defs, disable-error-code="assignment"
"""`wgmma` and TMA in PTX, for tiles whose sides are no powers of two. Gluon's own operations take no other.

A fragment is a tuple of one thread's registers. Of a warp's 16 rows a thread has `lane // 4` and the one 8 below, and
of each 8 columns the two from `2 * (lane % 4)`. So element i of an accumulator is in the thread's row `i // 2 % 2`, and
in column group `i // 4`. Rounded in pairs, an accumulator is the A operand of the next product.

In shared memory a tile is [chunk of channels, row, ROW_BYTES], under the swizzle of that width, as TMA writes it.
"""

from floorline.kernels.runtime.gluon import constexpr_function, gl, jit


@constexpr_function
def _registers(first, count):
    return "{" + ", ".join(f"${i}" for i in range(first, first + count)) + "}"


@constexpr_function
def _tied(count):
    """Return the constraints of `count` fp32 registers that are both read and written."""
    return ",".join(["=f"] * count + [*map(str, range(count))])


@constexpr_function
def _descriptor(name, operand, offset, row_bytes, chunk_bytes):
    """Return PTX that builds a matrix descriptor, from an operand that holds a shared address divided by 16.

    That operand's top bits are 0. Taking them in hides that the high word is constant, or ptxas sets it for each wgmma.
    """
    low, high = offset >> 4 | chunk_bytes >> 4 << 16, 8 * row_bytes >> 4 | {128: 1, 64: 2}[row_bytes] << 30
    return (
        f"add.u32 low, ${operand}, {low}; shr.u32 high, ${operand}, 30; or.b32 high, high, {high};"
        f" mov.b64 {name}, {{low, high}};"
    )


@constexpr_function
def _group(instructions):
    body = "\n".join(instructions)
    return (
        f"{{ .reg .b32 low, high; .reg .b64 a, b; wgmma.fence.sync.aligned;\n{body} wgmma.commit_group.sync.aligned; }}"
    )


@constexpr_function
def _ss_ptx(a_rows, columns, depth, row_bytes, dtype):
    count, instructions = columns // 2, []
    for k in range(0, 2 * depth, 32):
        chunk, within = divmod(k, row_bytes)
        instructions += [
            _descriptor("a", count, chunk * a_rows * row_bytes + within, row_bytes, 0),
            _descriptor("b", count + 1, chunk * columns * row_bytes + within, row_bytes, 0),
            f"wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.{dtype}.{dtype} {_registers(0, count)}, a, b,",
            f"{int(k > 0)}, 1, 1, 0, 0;",
        ]
    return _group(instructions)


@constexpr_function
def _rs_ptx(count, steps, row_bytes, dtype):
    instructions = []
    for k in range(steps):
        instructions += [
            _descriptor("b", 2 * count + 4 * steps, 16 * k * row_bytes, row_bytes, 16 * steps * row_bytes),
            f"wgmma.mma_async.sync.aligned.m64n{2 * count}k16.f32.{dtype}.{dtype} {_registers(0, count)},",
            f"{_registers(2 * count + 4 * k, 4)}, b, 1, 1, 1, 1;",
        ]
    return _group(instructions)


@constexpr_function
def _repeated(text, count):
    return text * count


@constexpr_function
def _floats(count):
    return (gl.float32,) * count


@jit
def wgmma_ss(
    a, b, A_ROWS: gl.constexpr, COLUMNS: gl.constexpr, DEPTH: gl.constexpr, ROW_BYTES: gl.constexpr, DTYPE: gl.constexpr
):
    """Start and commit A B^T. `a` addresses 64 of a tile's A_ROWS rows, and `b` a tile of COLUMNS rows."""
    TEXT: gl.constexpr = _ss_ptx(A_ROWS, COLUMNS, DEPTH, ROW_BYTES, DTYPE)
    CONSTRAINTS: gl.constexpr = _repeated("=f,", COLUMNS // 2) + "r,r"
    return gl.inline_asm_elementwise(TEXT, CONSTRAINTS, [a >> 4, b >> 4], _floats(COLUMNS // 2), False, 1)


@jit
def wgmma_rs(acc, a, b, ROW_BYTES: gl.constexpr, DTYPE: gl.constexpr):
    """Start and commit acc + A B, where `a` is a fragment of packed pairs, and `b` addresses a tile."""
    TEXT: gl.constexpr = _rs_ptx(len(acc), len(a) // 4, ROW_BYTES, DTYPE)
    CONSTRAINTS: gl.constexpr = _tied(len(acc)) + _repeated(",r", len(a) + 1)
    return gl.inline_asm_elementwise(TEXT, CONSTRAINTS, acc + a + (b >> 4,), _floats(len(acc)), False, 1)


@jit
def wgmma_wait(fragment, PENDING: gl.constexpr):
    """Wait until at most PENDING groups are in flight. No use of the returned `fragment` can move above that."""
    TEXT: gl.constexpr = f"wgmma.wait_group.sync.aligned {PENDING};"
    return gl.inline_asm_elementwise(TEXT, _tied(len(fragment)), fragment, _floats(len(fragment)), False, 1)


@jit
def pack_pairs(fragment, DTYPE: gl.constexpr):
    """Round an fp32 fragment to "bf16" or "f16", two values a word."""
    words = ()
    for i in gl.static_range(0, len(fragment), 2):
        pair = fragment[i], fragment[i + 1]
        words += (
            gl.inline_asm_elementwise("cvt.rn." + DTYPE + "x2.f32 $0, $2, $1;", "=r,f,f", pair, gl.int32, False, 1),
        )
    return words


@jit
def swizzled(offset, ROW_BYTES: gl.constexpr):
    """Return where the swizzle puts a byte offset in a tile."""
    return offset ^ (offset >> 3 & ROW_BYTES - 16)


@jit
def tensor_map(KERNEL: gl.constexpr, INDEX: gl.constexpr):
    """Return the address of a kernel's INDEX-th TMA descriptor. They must be its first parameters, and of rank 4.

    Triton passes each as 9 PTX parameters: the map, the shape and the strides.
    """
    TEXT: gl.constexpr = "mov.b64 $0, " + KERNEL + f"_param_{9 * INDEX}; cvta.param.u64 $0, $0;"
    return gl.inline_asm_elementwise(TEXT, "=l", [], gl.int64, True, 1)


@jit
def _elected(TEXT: gl.constexpr, CONSTRAINTS: gl.constexpr, operands):
    """Emit an instruction for one thread of the warp."""
    WHOLE: gl.constexpr = "{ .reg .pred p; elect.sync _|p, -1; @p " + TEXT + " } // $0"
    gl.inline_asm_elementwise(WHOLE, "=r," + CONSTRAINTS, operands, gl.int32, False, 1)


@jit
def prefetch_tensor_map(tensor):
    _elected("prefetch.tensormap [$1];", "l", [tensor])


@jit
def mbarrier_expect(barrier, count):
    """Arrive once for the warp, and have the barrier wait for `count` bytes too."""
    _elected("mbarrier.arrive.expect_tx.shared.b64 _, [$1], $2;", "r,r", [barrier, count])


@jit
def tma_load_4d(address, tensor, corner, barrier):
    """Start the load of the box at `corner`, whose coordinates are outermost first."""
    FORM: gl.constexpr = "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes "
    _elected(
        FORM + "[$1], [$2, {$7, $6, $5, $4}], [$3];",
        "r,l,r,r,r,r,r",
        (address, tensor, barrier, corner[0], corner[1], corner[2], corner[3]),
    )


@jit
def tma_store_4d(address, tensor, corner):
    FORM: gl.constexpr = "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group "
    _elected(
        FORM + "[$2, {$6, $5, $4, $3}], [$1];",
        "r,l,r,r,r,r",
        (address, tensor, corner[0], corner[1], corner[2], corner[3]),
    )


@jit
def tma_store_commit():
    gl.inline_asm_elementwise("cp.async.bulk.commit_group; // $0", "=r", [], gl.int32, False, 1)


@jit
def tma_store_wait_read():
    """Wait until the thread's committed stores have read their shared memory."""
    gl.inline_asm_elementwise("cp.async.bulk.wait_group.read 0; // $0", "=r", [], gl.int32, False, 1)


@jit
def scale_rows(fragment, factors):
    """Multiply an accumulator by a factor for each of the thread's two rows."""
    products = ()
    for i in gl.static_range(len(fragment)):
        products += (fragment[i] * factors[i // 2 % 2],)
    return products
