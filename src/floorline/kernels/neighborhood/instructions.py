"""PTX for what Gluon cannot express: shared memory whose rows are no power of two, and warps that go their own ways.

A scalar here may differ between threads. Shared memory holds vectors of 128 bytes, whose eight 16-byte pieces are
permuted by the vector's index. That is the swizzle of `wgmma`, and under it eight vectors whose indices differ modulo 8
share no bank.
"""

from floorline.kernels.runtime.gluon import gl, jit

VECTOR = gl.constexpr(128)  # bytes

# ptxas turns this form of the test, and no other that was tried, into one R2P for seven bits.
_HIDE = gl.constexpr(
    "{ .reg .b32 b; .reg .pred p; "
    + "".join(
        f"and.b32 b, $16, {1 << i}; setp.eq.s32 p, b, 0; selp.f32 ${i}, 0fFF800000, ${8 + i}, p; " for i in range(8)
    )
    + "}"
)


@jit
def _do(TEXT: gl.constexpr, OPERANDS: gl.constexpr, operands):
    """Where it stands: LLVM neither moves it out of a loop nor keeps its result in a register for later."""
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
    """The same for a condition."""
    return gl.inline_asm_elementwise("vote.sync.all.pred $0, $1, -1;", "=b,b", [flag], gl.int1, is_pure=False, pack=1)


@jit
def afresh(x):
    """The same number. What is worked out from it is not kept in a register from one turn of a loop to the next."""
    return _do("shfl.sync.idx.b32 $0, $1, 0, 31, -1;", "=r,r", [x])


@jit
def shared_base():
    """The address of a kernel's only allocation."""
    return gl.inline_asm_elementwise("mov.u32 $0, global_smem;", "=r", [], gl.int32, is_pure=True, pack=1)


@jit
def piece_offset(vector, piece):
    return vector * VECTOR + ((vector ^ piece) & 7) * 16


@jit
def moved(address, count, stride):
    """A global address plus a product of 32-bit numbers."""
    TEXT: gl.constexpr = "mad.wide.s32 $0, $2, $3, $1;"
    return gl.inline_asm_elementwise(TEXT, "=l,l,r,r", [address, count, stride], gl.int64, is_pure=False, pack=1)


@jit
def copy_piece(address, source):
    """Starts a copy of 16 bytes from a global address."""
    _do("cp.async.cg.shared.global [$1], [$2], 16; // $0", "=r,r,l", [address, source])


@jit
def copy_piece_or_zeros(address, source, absent):
    """An absent source is not read."""
    _do("cp.async.cg.shared.global [$1], [$2], 16, $3; // $0", "=r,r,l,b", [address, source, absent])


@jit
def commit_copies():
    _do("cp.async.commit_group; // $0", "=r", [])


@jit
def await_copies():
    """The thread's own that have been committed. Gluon's `wait_group` would add a barrier for the whole program."""
    _do("cp.async.wait_group 0; // $0", "=r", [])


@jit
def clear_piece(address):
    _do("st.shared.v4.b32 [$1], {0, 0, 0, 0}; // $0", "=r,r", [address])


@jit
def store_word(address, word, wanted=True):
    _do("@$3 st.shared.b32 [$1], $2; // $0", "=r,r,r,b", [address, word, wanted])


@jit
def load_word(address):
    return _do("ld.shared.b32 $0, [$1];", "=r,r", [address])


@jit
def _matrices(addresses, TEXT: gl.constexpr):
    """Each run of eight elements in a thread's registers is one `ldmatrix`, at the first one's address."""
    return gl.inline_asm_elementwise(TEXT, "=r,=r,=r,=r" + ",r" * 8, [addresses], gl.bfloat16, is_pure=False, pack=8)


@jit
def load_matrices(addresses):
    return _matrices(addresses, "ldmatrix.sync.aligned.m8n8.x4.shared.b16 {$0, $1, $2, $3}, [$4];")


@jit
def load_matrices_crosswise(addresses):
    """With the second and third exchanged. Transposed, such a tile is a right operand with no register moved."""
    return _matrices(addresses, "ldmatrix.sync.aligned.m8n8.x4.shared.b16 {$0, $2, $1, $3}, [$4];")


@jit
def load_matrices_transposed(addresses):
    return _matrices(addresses, "ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {$0, $1, $2, $3}, [$4];")


@jit
def as_words(tile):
    """Each pair of bf16 values as one integer, twice. Carried round a loop as bf16, they would be split and joined."""
    TEXT: gl.constexpr = "mov.b32 $0, $2; mov.b32 $1, $2;"
    return gl.inline_asm_elementwise(TEXT, "=r,=r,r", [tile], gl.int32, is_pure=True, pack=2)


@jit
def as_halves(words):
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r", [words], gl.bfloat16, is_pure=True, pack=2)


@jit
def reciprocal(x):
    return gl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=r,r", [x], gl.float32, is_pure=True, pack=1)


@jit
def hide(scores, bits):
    """Of each eight scores in a thread's registers, those whose bit is clear in the first one's `bits` become -inf."""
    OPERANDS: gl.constexpr = "=&r," * 8 + "r," * 15 + "r"
    return gl.inline_asm_elementwise(_HIDE, OPERANDS, [scores, bits], gl.float32, is_pure=False, pack=8)


@jit
def sync_warp():
    _do("bar.warp.sync -1; // $0", "=r", [])


@jit
def sync_program():
    """Warps may meet here from different places in the code."""
    _do("barrier.sync 0; // $0", "=r", [])


@jit
def barrier_init(address, arrivals):
    _do("mbarrier.init.shared.b64 [$1], $2; // $0", "=r,r,r", [address, arrivals])


@jit
def barrier_wait(address, parity):
    TEXT: gl.constexpr = "{ .reg .pred p; again: mbarrier.try_wait.parity.shared.b64 p, [$1], $2; @!p bra.uni again; }"
    _do(TEXT + " // $0", "=r,r,r", [address, parity])


@jit
def barrier_arrive(address):
    """Once for the warp."""
    _do("{ .reg .pred p; elect.sync _|p, -1; @p mbarrier.arrive.shared.b64 _, [$1]; } // $0", "=r,r", [address])


@jit
def keep_56_registers():
    """Of the 128 that a thread starts with, so that three other warpgroups can have 152."""
    _do("setmaxnreg.dec.sync.aligned.u32 56; // $0", "=r", [])


@jit
def take_152_registers():
    _do("setmaxnreg.inc.sync.aligned.u32 152; // $0", "=r", [])
