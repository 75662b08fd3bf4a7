# mypy: allow-untyped-defs
# mypy: disable-error-code="assignment,misc"
# ruff: noqa: RUF005  (Triton cannot unpack into a tuple)
"""The PTX that these kernels need beyond `parts/ptx.py`. As there, a scalar may differ between threads.

An accumulator or an operand is a tuple of a thread's registers, in the order that the PTX manual gives them.
"""

from floorline.kernels.parts import ptx
from floorline.kernels.runtime.gluon import constexpr_function, gl, jit


@constexpr_function
def _floats(count):
    return (gl.float32,) * count


@constexpr_function
def _operands(first, count):
    return "{" + ", ".join(f"${i}" for i in range(first, first + count)) + "}"


@constexpr_function
def _in_place(count, more):
    """Return the constraints of `count` registers that are read and written, and then of `more` that are read."""
    return ",".join(["=r"] * count + [str(i) for i in range(count)] + ["r"] * more)


@constexpr_function
def _written(count, more):
    return ",".join(["=r"] * count + ["r"] * more)


@constexpr_function
def _wgmma_text(columns, steps, adds, transposed, pitch, kind):
    """Spell `steps` wgmmas along k. After the accumulator come A's registers and the shared address of B.

    B's rows have the 128-byte swizzle, and go on `pitch` bytes later. Each is a column, or if `transposed` one k.
    """
    count = columns // 2
    first_a = 2 * count if adds else count
    text = "{ .reg .b32 start, low; .reg .b64 b; .reg .pred yes, no; setp.eq.b32 yes, 0, 0; setp.ne.b32 no, 0, 0;"
    text += f" shr.u32 start, ${first_a + 4 * steps}, 4; wgmma.fence.sync.aligned;"
    depth, ending = (8, "") if kind == "tf32" else (16, f", {int(transposed)}")
    for step in range(steps):
        # The descriptor counts in 16 bytes: the start and the pitch, then the stride of 8 rows and the swizzle.
        offset = step * 128 if transposed else step % 4 * 2 + step // 4 * pitch // 16
        text += f" add.u32 low, start, {pitch // 16 << 16 | offset}; mov.b64 b, {{low, {1 << 30 | 64}}};"
        text += f" wgmma.mma_async.sync.aligned.m64n{columns}k{depth}.f32.{kind}.{kind} {_operands(0, count)},"
        text += f" {_operands(first_a + 4 * step, 4)}, b, {'yes' if adds or step else 'no'}, 1, 1{ending};"
    return text + " }"


@jit
def _wgmma(acc, a, b_address, COLUMNS: gl.constexpr, TRANSPOSED: gl.constexpr, PITCH: gl.constexpr, KIND: gl.constexpr):
    """Start adding a product to `acc`, or with an empty one to zeros."""
    TEXT: gl.constexpr = _wgmma_text(COLUMNS, len(a) // 4, len(acc) > 0, TRANSPOSED, PITCH, KIND)
    CONSTRAINTS: gl.constexpr = _in_place(len(acc), len(a) + 1) if len(acc) > 0 else _written(COLUMNS // 2, len(a) + 1)
    return gl.inline_asm_elementwise(TEXT, CONSTRAINTS, acc + a + (b_address,), _floats(COLUMNS // 2), False, 1)


@jit
def wgmma(acc, a, b_address, COLUMNS: gl.constexpr, PITCH: gl.constexpr, KIND: gl.constexpr):
    """Start adding to `acc`, which may be empty, a (64 x 16 n) times the transpose of COLUMNS rows in shared memory."""
    return _wgmma(acc, a, b_address, COLUMNS, False, PITCH, KIND)


@jit
def wgmma_add(acc, a, b_address, PITCH: gl.constexpr, KIND: gl.constexpr):
    """Start adding to `acc` a (64 x 16 n) times 16 n rows in shared memory."""
    return _wgmma(acc, a, b_address, 2 * len(acc), True, PITCH, KIND)


@jit
def tf32_operand(acc):
    """Return an accumulator as operand A. Of each 8 floats in a row of B, the even ones must then come first."""
    operand = ()
    for i in gl.static_range(0, len(acc), 4):
        operand += (acc[i], acc[i + 2], acc[i + 1], acc[i + 3])
    return operand


@jit
def wgmma_tf32(acc, a, b_address):
    """Start adding to `acc`, which may be empty, the accumulator `a` (64 x 32) times the transpose of 32 rows."""
    return _wgmma(acc, tf32_operand(a), b_address, 32, False, 16, "tf32")


@jit
def wgmma_commit():
    ptx._asm("wgmma.commit_group.sync.aligned; // $0", "=r", [])


@jit
def wgmma_wait(registers, PENDING: gl.constexpr):
    """Wait for all groups but the last PENDING. An accumulator passes through, so that no use of it comes earlier."""
    ptx._asm("wgmma.wait_group.sync.aligned $1; // $0", "=r,n", [PENDING])
    return pinned(registers)


@jit
def pinned(registers):
    """Return fp32 registers unchanged. LLVM computes them before this point, and uses them only after it."""
    return gl.inline_asm_elementwise("", _in_place(len(registers), 0), registers, _floats(len(registers)), False, 1)


@jit
def mma_in_fp16(a, b, c):
    """Return a (16 x 16) times b (16 x 8) plus c. All are words of fp16, so a result is an operand as it is."""
    FORM: gl.constexpr = "mma.sync.aligned.m16n8k16.row.col.f16.f16.f16.f16 "
    TEXT: gl.constexpr = FORM + "{$0, $1}, {$2, $3, $4, $5}, {$6, $7}, {$8, $9};"
    return gl.inline_asm_elementwise(TEXT, _written(2, 8), a + b + c, (gl.int32, gl.int32), False, 1)


@jit
def mma_tf32(a, b, c):
    """Return a (16 x 8) times b (8 x 8) plus c."""
    FORM: gl.constexpr = "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
    TEXT: gl.constexpr = FORM + "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};"
    return gl.inline_asm_elementwise(TEXT, _written(4, 10), a + b + c, _floats(4), False, 1)


@jit
def mma_16x16(a, b, c, KIND: gl.constexpr):
    """Return a times b plus c, each 16 x 16. `b` and `c` have their left halves first."""
    return ptx.mma_m16n8k16(a, b[:2], c[:4], KIND) + ptx.mma_m16n8k16(a, b[2:], c[4:], KIND)


@jit
def pack(pair, KIND: gl.constexpr):
    """Round two fp32 values to KIND, "f16" or "bf16", in one word."""
    TEXT: gl.constexpr = "cvt.rn." + KIND + "x2.f32 $0, $2, $1;"
    return gl.inline_asm_elementwise(TEXT, "=r,r,r", [pair[0], pair[1]], gl.int32, True, 1)


@jit
def pack_all(values, KIND: gl.constexpr):
    words = ()
    for i in gl.static_range(0, len(values), 2):
        words += (pack((values[i], values[i + 1]), KIND),)
    return words


@jit
def to_tf32(values):
    return [gl.inline_asm_elementwise("cvt.rn.tf32.f32 $0, $1;", "=r,r", [x], gl.float32, True, 1) for x in values]


@jit
def high_and_low(values, KIND: gl.constexpr):
    """Return the words of two parts that add up to 16 bits of each fp32 value."""
    high = [(x.to(gl.int32, bitcast=True) & -0x10000).to(gl.float32, bitcast=True) for x in values]
    return pack_all(high, KIND), pack_all(minus(values, high), KIND)


@jit
def unpack_all(words, KIND: gl.constexpr):
    HALVES: gl.constexpr = "{ .reg .b16 l, h; mov.b32 {l, h}, $2; cvt.f32.f16 $0, l; cvt.f32.f16 $1, h; }"
    TEXT: gl.constexpr = HALVES if KIND == "f16" else "shl.b32 $0, $2, 16; and.b32 $1, $2, 0xffff0000;"
    values = ()
    for i in gl.static_range(len(words)):
        values += gl.inline_asm_elementwise(TEXT, "=r,=r,r", [words[i]], _floats(2), True, 1)
    return values


@jit
def scheduling_barrier():
    """Keep ptxas from moving work across this point, in a kernel whose grid has one axis."""
    ptx.scheduling_barrier(gl.program_id(1) != 0, ptx.shared_base())


@jit
def hidden_zero(lane):
    """Return 0, in a kernel whose grid has one axis. To the compiler it is a value that differs between lanes."""
    return lane * gl.program_id(1)


@jit
def plus(x, y):
    sums = ()
    for i in gl.static_range(len(x)):
        sums += (x[i] + y[i],)
    return sums


@jit
def minus(x, y):
    differences = ()
    for i in gl.static_range(len(x)):
        differences += (x[i] - y[i],)
    return differences


@jit
def by_column(values, factors):
    products = ()
    for i in gl.static_range(len(values)):
        products += (values[i] * factors[i // 4 * 2 + i % 2],)
    return products


@jit
def shfl(x, lane):
    return gl.inline_asm_elementwise("shfl.sync.idx.b32 $0, $1, $2, 31, -1;", "=r,r,r", [x, lane], x.dtype, False, 1)


@jit
def warp_cumsum(x):
    TEXT: gl.constexpr = (
        "{ .reg .f32 y; .reg .pred p; shfl.sync.up.b32 y|p, $1, $2, 0, -1; mov.b32 $0, $1; @p add.f32 $0, $1, y; }"
    )
    for i in gl.static_range(5):
        x = gl.inline_asm_elementwise(TEXT, "=r,r,n", [x, 1 << i], gl.float32, False, 1)
    return x


@jit
def warp_max(x):
    return ptx._asm("redux.sync.max.s32 $0, $1, -1;", "=r,r", [x])


@jit
def cp_async_or_zeros(address, OFFSET: gl.constexpr, source, SOURCE_OFFSET: gl.constexpr, absent, pred):
    """Start a copy of 16 bytes to shared memory. If `absent`, they are zeros and `source` is not read."""
    TEXT: gl.constexpr = "@$6 cp.async.cg.shared.global [$1 + $2], [$3 + $4], 16, $5; // $0"
    ptx._asm(TEXT, "=r,r,n,l,n,b,b", [address, OFFSET, source, SOURCE_OFFSET, absent, gl.to_tensor(pred)])


@jit
def cp_async_wait_but_last():
    ptx._asm("cp.async.wait_group 1; // $0", "=r", [])


@jit
def mbarrier_init_once(address, ARRIVALS: gl.constexpr):
    """Have one lane of the warp start a barrier."""
    TEXT: gl.constexpr = "{ .reg .pred p; elect.sync _|p, -1; @p mbarrier.init.shared.b64 [$1], $2; } // $0"
    ptx._asm(TEXT, "=r,r,n", [address, ARRIVALS])


@jit
def mbarrier_arrive_as(address, count):
    """Arrive `count` times for the warp, when all its threads have come."""
    ptx.sync_warp()
    TEXT: gl.constexpr = "{ .reg .pred p; elect.sync _|p, -1; @p mbarrier.arrive.shared.b64 _, [$1], $2; } // $0"
    ptx._asm(TEXT, "=r,r,r", [address, count])


@jit
def ld_shared_float(address):
    return ptx.ld_shared_b32(address).to(gl.float32, bitcast=True)


@jit
def ld_global_floats(pointer):
    return ptx._asm_x4("ld.global.v4.b32 {$0, $1, $2, $3}, [$4];", "l", [pointer], _floats(4))


@jit
def ld_shared_floats(address):
    return ptx._asm_x4("ld.shared.v4.b32 {$0, $1, $2, $3}, [$4];", "r", [address], _floats(4))


@jit
def ld_shared_pair(address):
    return [word.to(gl.float32, bitcast=True) for word in ptx.ld_shared_v2(address)]


@jit
def ldmatrix_x2_trans(address):
    TEXT: gl.constexpr = "ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {$0, $1}, [$2];"
    return gl.inline_asm_elementwise(TEXT, "=r,=r,r", [address], (gl.int32, gl.int32), False, 1)


@jit
def stmatrix_x2_trans(address, words):
    ptx._asm("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [$1], {$2, $3}; // $0", "=r,r,r,r", (address,) + words)


@jit
def st_shared_v4(address, values, pred):
    ptx._asm(
        "@$2 st.shared.v4.b32 [$1], {$3, $4, $5, $6}; // $0", "=r,r,b,r,r,r,r", (address, gl.to_tensor(pred)) + values
    )


@jit
def ld_global_pair(pointer):
    return gl.inline_asm_elementwise("ld.global.v2.b32 {$0, $1}, [$2];", "=r,=r,l", [pointer], _floats(2), False, 1)


@jit
def st_global(target, values, pred):
    ptx.st_global(target.to(gl.int64), values, gl.to_tensor(pred))
