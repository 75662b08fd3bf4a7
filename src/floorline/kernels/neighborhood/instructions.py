"""PTX for what Gluon's shared memory cannot express: rows of any count, and warps that read overlapping windows of them.

An address here is a scalar that differs between threads. Memory holds vectors of 128 bytes, whose eight 16-byte pieces
are permuted by the vector's index, so that eight vectors with different indices modulo 8 share no bank.
"""

from floorline.kernels.runtime.gluon import gl, jit

VECTOR = gl.constexpr(128)  # bytes


@jit
def _do(TEXT: gl.constexpr, OPERANDS: gl.constexpr, operands):
    return gl.inline_asm_elementwise(TEXT, OPERANDS, operands, gl.int32, is_pure=False, pack=1)


@jit
def thread_index():
    return _do("mov.u32 $0, %tid.x;", "=r", [])


@jit
def warp_index():
    """Through a shuffle, which tells the compiler that a warp's threads branch together on it."""
    return _do("shfl.sync.idx.b32 $0, $1, 0, 31, -1;", "=r,r", [thread_index() >> 5])


@jit
def in_whole_warp(flag):
    """The compiler keeps what follows from a vote in registers that the warp shares."""
    return gl.inline_asm_elementwise("vote.sync.all.pred $0, $1, -1;", "=b,b", [flag], gl.int1, is_pure=False, pack=1)


@jit
def shared_base():
    """The address of a kernel's only allocation."""
    return gl.inline_asm_elementwise("mov.u32 $0, global_smem;", "=r", [], gl.int32, is_pure=True, pack=1)


@jit
def piece_offset(vector, piece):
    return vector * VECTOR + ((vector ^ piece) & 7) * 16


@jit
def moved(address, count, stride):
    """A global address plus a product of 32-bit numbers. As one instruction, LLVM cannot keep it in registers for later."""
    return gl.inline_asm_elementwise(
        "mad.wide.s32 $0, $2, $3, $1;", "=l,l,r,r", [address, count, stride], gl.int64, is_pure=False, pack=1
    )


@jit
def copy_piece(address, source, wanted):
    """Starts a copy of 16 bytes from a global address."""
    _do("@$3 cp.async.cg.shared.global [$1], [$2], 16; // $0", "=r,r,l,b", [address, source, wanted])


@jit
def copy_piece_or_zeros(address, source, absent):
    _do("cp.async.cg.shared.global [$1], [$2], 16, $3; // $0", "=r,r,l,b", [address, source, absent])


@jit
def commit_copies():
    _do("cp.async.commit_group; // $0", "=r", [])


@jit
def await_copies():
    """The thread's own, that have been committed. Gluon's `wait_group` would add a barrier for the whole program."""
    _do("cp.async.wait_group 0; // $0", "=r", [])


@jit
def store_word(address, word, wanted=True):
    _do("@$3 st.shared.b32 [$1], $2; // $0", "=r,r,r,b", [address, word, wanted])


@jit
def load_word(address):
    return _do("ld.shared.b32 $0, [$1];", "=r,r", [address])


@jit
def sync_warp():
    _do("bar.warp.sync -1; // $0", "=r", [])


@jit
def sync_program():
    """Warps may meet here from different places in the code."""
    _do("barrier.sync 0; // $0", "=r", [])


@jit
def _matrices(addresses, TEXT: gl.constexpr):
    """Each run of eight elements in a thread's registers is one `ldmatrix`, at the first one's address."""
    return gl.inline_asm_elementwise(TEXT, "=r,=r,=r,=r" + ",r" * 8, [addresses], gl.bfloat16, is_pure=False, pack=8)


@jit
def load_matrices(addresses):
    return _matrices(addresses, "ldmatrix.sync.aligned.m8n8.x4.shared.b16 {$0, $1, $2, $3}, [$4];")


@jit
def load_matrices_crosswise(addresses):
    """With the second and third matrix exchanged, so that the same addresses serve a left or a right operand."""
    return _matrices(addresses, "ldmatrix.sync.aligned.m8n8.x4.shared.b16 {$0, $2, $1, $3}, [$4];")


@jit
def load_matrices_transposed(addresses):
    return _matrices(addresses, "ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {$0, $1, $2, $3}, [$4];")


@jit
def as_words(tile):
    """Each pair of bf16 values as one integer, twice. Carried through a loop as bf16, they would be split and joined."""
    return gl.inline_asm_elementwise(
        "mov.b32 $0, $2; mov.b32 $1, $2;", "=r,=r,r", [tile], gl.int32, is_pure=True, pack=2
    )


@jit
def as_halves(words):
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r", [words], gl.bfloat16, is_pure=True, pack=2)


@jit
def reciprocal(x):
    return gl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=r,r", [x], gl.float32, is_pure=True, pack=1)


@jit
def store_byte(address, byte):
    _do("st.shared.b8 [$1], $2; // $0", "=r,r,r", [address, byte])


@jit
def barrier_init(address, arrivals):
    _do("mbarrier.init.shared.b64 [$1], $2; // $0", "=r,r,r", [address, arrivals])


@jit
def barrier_wait(address, parity):
    _do(
        "{ .reg .pred p; again: mbarrier.try_wait.parity.shared.b64 p, [$1], $2; @!p bra.uni again; } // $0",
        "=r,r,r",
        [address, parity],
    )


@jit
def barrier_arrive(address):
    """Once for the warp."""
    _do("{ .reg .pred p; elect.sync _|p, -1; @p mbarrier.arrive.shared.b64 _, [$1]; } // $0", "=r,r", [address])


_SELECT = gl.constexpr(
    "{ .reg .b32 b; .reg .pred p; "
    + "".join(f"and.b32 b, $16, {1 << i}; setp.eq.s32 p, b, 0; selp.f32 ${i}, 0fFF800000, ${8 + i}, p; " for i in range(8))
    + "}"
)


@jit
def hide(scores, bits):
    """Of each eight scores in a thread's registers, those whose bit is clear in the first one's `bits` become -inf."""
    return gl.inline_asm_elementwise(_SELECT, "=&r," * 8 + "r," * 15 + "r", [scores, bits], gl.float32, is_pure=False, pack=8)


@jit
def take_registers(SPARE: gl.constexpr):
    _do("setmaxnreg.inc.sync.aligned.u32 152; // $0" if SPARE else "setmaxnreg.inc.sync.aligned.u32 160; // $0", "=r", [])


@jit
def give_up_registers(SPARE: gl.constexpr):
    _do("setmaxnreg.dec.sync.aligned.u32 56; // $0" if SPARE else "setmaxnreg.dec.sync.aligned.u32 32; // $0", "=r", [])


@jit
def clear_piece(address):
    _do("st.shared.v4.b32 [$1], {0, 0, 0, 0}; // $0", "=r,r", [address])


@jit
def settle(x, address, never):
    """Has `x` worked out before the next load from shared memory, by a store that does not happen.

    ptxas would put off a sum that nothing waits for, and spill its terms.
    """
    _do("@$3 st.shared.b32 [$1], $2; // $0", "=r,r,r,b", [address, x, never])


@jit
def await_older_copies():
    _do("cp.async.wait_group 1; // $0", "=r", [])


@jit
def barrier_arrive_after_copies(address):
    """Once for each thread, when the copies that it has started have landed."""
    _do("cp.async.mbarrier.arrive.noinc.shared.b64 [$1]; // $0", "=r,r", [address])
