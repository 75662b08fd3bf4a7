# mypy: allow-untyped-defs
"""PTX for what Gluon cannot express: shared memory whose rows are no power of two, and warps that go their own ways.

A scalar here may differ between threads. Shared memory holds vectors of 128 bytes, whose eight 16-byte chunks are
permuted by the vector's index. That is the swizzle of `wgmma`, and under it eight vectors whose indices differ modulo 8
share no bank.
"""

from floorline.kernels.runtime.gluon import gl, jit

VECTOR = gl.constexpr(128)  # bytes
BF16 = gl.constexpr("bf16")  # the other TYPE is "f16"
_WORDS, _FLOATS = gl.constexpr((gl.int32,) * 4), gl.constexpr((gl.float32,) * 4)


@jit
def _asm(TEXT: gl.constexpr, CONSTRAINTS: gl.constexpr, operands):
    """Emit volatile PTX: LLVM neither moves it out of a loop nor keeps its result in a register for later."""
    return gl.inline_asm_elementwise(TEXT, CONSTRAINTS, operands, gl.int32, is_pure=False, pack=1)


@jit
def _asm_x4(TEXT: gl.constexpr, CONSTRAINTS: gl.constexpr, operands, DTYPES: gl.constexpr):
    """Emit volatile PTX that has four results, $0 to $3."""
    return gl.inline_asm_elementwise(TEXT, "=r,=r,=r,=r," + CONSTRAINTS, operands, DTYPES, is_pure=False, pack=1)


@jit
def thread_index():
    return _asm("mov.u32 $0, %tid.x;", "=r", [])


@jit
def warp_index():
    """Return the warp's index through a shuffle, which tells the compiler that branching on it is warp-uniform."""
    return opaque(thread_index() >> 5)


@jit
def vote_all(flag):
    """Return whether `flag` is true in every lane, so that branching on it is warp-uniform."""
    return gl.inline_asm_elementwise("vote.sync.all.pred $0, $1, -1;", "=b,b", [flag], gl.int1, is_pure=False, pack=1)


@jit
def opaque(x):
    """Return a warp-uniform `x` unchanged. What follows from it is not kept in registers between loop iterations."""
    return _asm("shfl.sync.idx.b32 $0, $1, 0, 31, -1;", "=r,r", [x])


@jit
def opaque_lane():
    """Return the lane's index through a shuffle, so that what follows from it is not computed any earlier."""
    return _asm("shfl.sync.bfly.b32 $0, $1, 0, 31, -1;", "=r,r", [thread_index()]) & 31


@jit
def scheduling_barrier(never, address):
    """End a basic block, so that ptxas moves no work across this point. `never` is false, but only at run time."""
    TEXT: gl.constexpr = "{ again: @$1 st.volatile.shared.b32 [$2], 0; @$1 bra.uni again; } // $0"
    _asm(TEXT, "=r,b,r", [never, address])


@jit
def comment(TEXT: gl.constexpr):
    """Emit no instruction. Branches that end in different comments are not merged."""
    _asm("// $0 " + TEXT, "=r", [])


@jit
def shared_base():
    """Return the shared-memory address of a kernel's only allocation."""
    return gl.inline_asm_elementwise("mov.u32 $0, global_smem;", "=r", [], gl.int32, is_pure=True, pack=1)


@jit
def swizzle_128b(vector, chunk):
    """Return the byte offset of one 16-byte chunk of a vector."""
    return vector * VECTOR + ((vector ^ chunk) & 7) * 16


@jit
def mad_wide(address, count, stride):
    """Return `address` + `count` * `stride`, both unsigned 32-bit, in two instructions. `mad.wide` becomes three."""
    TEXT: gl.constexpr = (
        "{ .reg .b32 a, b; mov.b64 {a, b}, $1; mad.lo.cc.u32 a, $2, $3, a; madc.hi.u32 b, $2, $3, b;"
        " mov.b64 $0, {a, b}; }"
    )
    return gl.inline_asm_elementwise(TEXT, "=l,l,r,r", [address, count, stride], gl.int64, is_pure=False, pack=1)


@jit
def cp_async_16(address, OFFSET: gl.constexpr, source, pred):
    """Start a copy of 16 bytes from the global `source` to the shared `address` + OFFSET."""
    TEXT: gl.constexpr = "@$4 cp.async.cg.shared.global [$1 + $2], [$3], 16; // $0"
    _asm(TEXT, "=r,r,n,l,b", [address, OFFSET, source, pred])


@jit
def cp_async_commit():
    _asm("cp.async.commit_group; // $0", "=r", [])


@jit
def cp_async_wait():
    """Wait for this thread's committed copies. Gluon's `wait_group` would add a barrier for the whole CTA."""
    _asm("cp.async.wait_group 0; // $0", "=r", [])


@jit
def st_shared_b32(address, word, pred=True):
    _asm("@$3 st.shared.b32 [$1], $2; // $0", "=r,r,r,b", [address, word, pred])


@jit
def st_shared_v2(address, words, pred):
    _asm("@$4 st.shared.v2.b32 [$1], {$2, $3}; // $0", "=r,r,r,r,b", [address, words[0], words[1], pred])


@jit
def st_shared_u16(address, value):
    _asm("st.shared.u16 [$1], $2; // $0", "=r,r,r", [address, value])


@jit
def ld_shared_u16(address):
    return _asm("ld.shared.u16 $0, [$1];", "=r,r", [address])


@jit
def ld_shared_b32(address):
    return _asm("ld.shared.b32 $0, [$1];", "=r,r", [address])


@jit
def ld_shared_v4(address):
    return _asm_x4("ld.shared.v4.b32 {$0, $1, $2, $3}, [$4];", "r", [address], _WORDS)


@jit
def st_global_cs_v4(target, words, pred):
    """Store 16 bytes to a global address, marked evict-first in L2."""
    TEXT: gl.constexpr = "@$6 st.global.cs.v4.b32 [$1], {$2, $3, $4, $5}; // $0"
    _asm(TEXT, "=r,l,r,r,r,r,b", [target, words[0], words[1], words[2], words[3], pred])


@jit
def ldmatrix_x4(address, OFFSET: gl.constexpr, TRANSPOSED: gl.constexpr):
    """Load a word of each of four 8 x 8 matrices. Added to `address`, each OFFSET would be given a register."""
    FORM: gl.constexpr = "ldmatrix.sync.aligned.m8n8.x4" + (".trans" if TRANSPOSED else "")
    return _asm_x4(FORM + ".shared.b16 {$0, $1, $2, $3}, [$4 + $5];", "r,n", [address, OFFSET], _WORDS)


@jit
def stmatrix_x4(address, words):
    TEXT: gl.constexpr = "stmatrix.sync.aligned.m8n8.x4.shared.b16 [$1], {$2, $3, $4, $5}; // $0"
    _asm(TEXT, "=r,r,r,r,r,r", [address, words[0], words[1], words[2], words[3]])


@jit
def stmatrix_x4_trans(address, words):
    TEXT: gl.constexpr = "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [$1], {$2, $3, $4, $5}; // $0"
    _asm(TEXT, "=r,r,r,r,r,r", [address, words[0], words[1], words[2], words[3]])


@jit
def mma_m16n8k16(a, b, c, TYPE: gl.constexpr = BF16):
    """Return a (16 x 16) times b (16 x 8) plus c, of which a thread holds 4, 2 and 4 registers."""
    FORM: gl.constexpr = "mma.sync.aligned.m16n8k16.row.col.f32." + TYPE + "." + TYPE + ".f32 "
    TEXT: gl.constexpr = FORM + "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};"
    return _asm_x4(TEXT, "r" + ",r" * 9, [a[0], a[1], a[2], a[3], b[0], b[1], c[0], c[1], c[2], c[3]], _FLOATS)


@jit
def movmatrix_trans(word):
    """Transpose an 8 x 8 matrix of which each lane holds a word."""
    return _asm("movmatrix.sync.aligned.m8n8.trans.b16 $0, $1;", "=r,r", [word])


@jit
def cvt_bf16x2(low, high):
    """Round two fp32 values to bf16, packed in one word."""
    return gl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $2, $1;", "=r,r,r", [low, high], gl.int32, True, 1)


@jit
def cvt_x2(low, high, TYPE: gl.constexpr):
    """Do `cvt_bf16x2`, for either 16-bit TYPE."""
    return gl.inline_asm_elementwise("cvt.rn." + TYPE + "x2.f32 $0, $2, $1;", "=r,r,r", [low, high], gl.int32, True, 1)


@jit
def fma_bf16x2(a, b, c):
    return gl.inline_asm_elementwise("fma.rn.bf16x2 $0, $1, $2, $3;", "=r,r,r,r", [a, b, c], gl.int32, True, 1)


@jit
def shfl_xor(x, BIT: gl.constexpr):
    """Return the fp32 `x` of the lane whose index differs in BIT."""
    TEXT: gl.constexpr = "shfl.sync.bfly.b32 $0, $1, $2, 31, -1;"
    return gl.inline_asm_elementwise(TEXT, "=r,r,n", [x, BIT], gl.float32, is_pure=False, pack=1)


@jit
def atom_increment(counter, pred):
    """Add 1 to a global int32 in each thread where `pred` holds, and return what it was."""
    return _asm("@$2 atom.relaxed.gpu.global.add.s32 $0, [$1], 1;", "=r,l,b", [counter, pred])


@jit
def fence_proxy_async():
    """Order the thread's accesses to shared memory before those of TMA and `wgmma`."""
    _asm("fence.proxy.async.shared::cta; // $0", "=r", [])


@jit
def popc(x):
    return gl.inline_asm_elementwise("popc.b32 $0, $1;", "=r,r", [x], gl.int32, is_pure=True, pack=1)


@jit
def shfl_idx(x, lane):
    """Return the int32 `x` of another lane."""
    return _asm("shfl.sync.idx.b32 $0, $1, $2, 31, -1;", "=r,r,r", [x, lane])


@jit
def st_global(target, values, pred):
    """Store a tuple of 1, 2 or 4 words in each thread where `pred` holds. Gluon stores a scalar from one thread."""
    DATA: gl.constexpr = ("b32 [$1], $3", "v2.b32 [$1], {$3, $4}", "v4.b32 [$1], {$3, $4, $5, $6}")[len(values) // 2]
    _asm("@$2 st.global." + DATA + "; // $0", "=r,l,b" + ",r" * len(values), (target.to(gl.int64), pred) + values)  # noqa: RUF005


@jit
def vote_ballot(flag):
    return _asm("vote.sync.ballot.b32 $0, $1, -1;", "=r,b", [flag])


@jit
def prefix_sum(x):
    """Return the sum of the int32 `x` over this lane and those below."""
    TEXT: gl.constexpr = "{ .reg .pred p; .reg .b32 t; shfl.sync.up.b32 t|p, $0, $2, 0, -1; @p add.s32 $0, $0, t; }"
    for bit in gl.static_range(5):
        x = _asm(TEXT, "=r,0,n", [x, 1 << bit])
    return x


@jit
def prmt(low, high, SELECTOR: gl.constexpr):
    """Return four of the eight bytes of two words. Each hexadecimal digit of SELECTOR chooses one."""
    return gl.inline_asm_elementwise("prmt.b32 $0, $1, $2, $3;", "=r,r,r,n", [low, high, SELECTOR], gl.int32, True, 1)


@jit
def funnel_shift_right(low, high, bits):
    """Return the 32 bits of two words that start at `bits` modulo 32."""
    return gl.inline_asm_elementwise("shf.r.wrap.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, bits], gl.int32, True, 1)


@jit
def ld_global_v4(source, pred, MODIFIERS: gl.constexpr):
    """Load 16 bytes from a global address, or zeros where `pred` is false."""
    ZEROS: gl.constexpr = "mov.b32 $0, 0; mov.b32 $1, 0; mov.b32 $2, 0; mov.b32 $3, 0; "
    TEXT: gl.constexpr = ZEROS + "@$5 ld.global" + MODIFIERS + ".v4.b32 {$0, $1, $2, $3}, [$4];"
    return _asm_x4(TEXT, "l,b", [source, pred], _WORDS)


@jit
def st_global_b16(target, value):
    _asm("st.global.b16 [$1], $2; // $0", "=r,l,h", [target.to(gl.int64), value])


@jit
def rcp_approx(x):
    return gl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=r,r", [x], gl.float32, is_pure=True, pack=1)


@jit
def sync_warp():
    _asm("bar.warp.sync -1; // $0", "=r", [])


@jit
def sync_cta():
    """Wait for all warps, which may come from different places in the code. Gluon's own barriers have lower numbers."""
    _asm("barrier.sync 7; // $0", "=r", [])


@jit
def named_barrier_arrive(barrier, threads):
    """Signal a named barrier that `threads` threads meet, without waiting. Triton numbers its own from 0."""
    _asm("bar.arrive $1, $2; // $0", "=r,r,r", [gl.to_tensor(barrier), gl.to_tensor(threads)])


@jit
def named_barrier_sync(barrier, threads):
    """Wait until `threads` threads, this one included, have come to a named barrier."""
    _asm("bar.sync $1, $2; // $0", "=r,r,r", [gl.to_tensor(barrier), gl.to_tensor(threads)])


@jit
def mbarrier_init(address, arrivals):
    _asm("mbarrier.init.shared.b64 [$1], $2; // $0", "=r,r,r", [address, arrivals])


@jit
def mbarrier_wait(address, parity):
    TEXT: gl.constexpr = "{ .reg .pred p; again: mbarrier.try_wait.parity.shared.b64 p, [$1], $2; @!p bra.uni again; }"
    _asm(TEXT + " // $0", "=r,r,r", [address, parity])


@jit
def mbarrier_arrive(address):
    """Arrive once for the warp, when all its threads have come."""
    sync_warp()
    _asm("{ .reg .pred p; elect.sync _|p, -1; @p mbarrier.arrive.shared.b64 _, [$1]; } // $0", "=r,r", [address])


@jit
def mbarrier_arrive_if(address, pred):
    """Arrive once for each thread in which `pred` holds."""
    _asm("@$2 mbarrier.arrive.shared.b64 _, [$1]; // $0", "=r,r,b", [address, pred])


@jit
def cp_async_mbarrier_arrive(address):
    """Arrive once for the thread when the copies that it has started have landed. It does not wait for them."""
    _asm("cp.async.mbarrier.arrive.noinc.shared.b64 [$1]; // $0", "=r,r", [address])


@jit
def setmaxnreg_dec(COUNT: gl.constexpr):
    """Lower the warpgroup's registers to COUNT a thread, so that others can take the rest."""
    _asm("setmaxnreg.dec.sync.aligned.u32 $1; // $0", "=r,n", [COUNT])


@jit
def setmaxnreg_inc(COUNT: gl.constexpr):
    _asm("setmaxnreg.inc.sync.aligned.u32 $1; // $0", "=r,n", [COUNT])


@jit
def bits_from(first):
    """Return a word whose bits from `first` up are set. `first` may be any number."""
    return gl.inline_asm_elementwise("shl.b32 $0, -1, $1;", "=r,r", [gl.maximum(first, 0)], gl.int32, True, 1)


@jit
def tanh_approx(x):
    return gl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], gl.float32, is_pure=True, pack=1)


@jit
def st_shared_v4(address, words, pred):
    _asm("@$2 st.shared.v4.b32 [$1], {$3, $4, $5, $6}; // $0", "=r,r,b,r,r,r,r", (address, pred) + words)  # noqa: RUF005


@jit
def cp_async_16_or_zeros(address, source, hidden, pred):
    """Where `pred` holds, start a copy of 16 bytes to shared memory. If `hidden`, it reads nothing and writes zeros."""
    _asm("@$4 cp.async.cg.shared.global [$1], [$2], 16, $3; // $0", "=r,r,l,b,b", [address, source, hidden, pred])


@jit
def cp_async_mbarrier_hold(address):
    """Keep an mbarrier's phase from completing until the thread's copies have landed. It counts as no arrival."""
    _asm("cp.async.mbarrier.arrive.shared.b64 [$1]; // $0", "=r,r", [address])


@jit
def redux_add(x):
    """Return the sum of the warp's int32 `x`."""
    return _asm("redux.sync.add.s32 $0, $1, -1;", "=r,r", [x])


@jit
def redux_min(x):
    """Return the warp's least `x`, in a uniform register."""
    return _asm("redux.sync.min.u32 $0, $1, -1;", "=r,r", [x])


@jit
def ld_shared_v2(address):
    return gl.inline_asm_elementwise(
        "ld.shared.v2.b32 {$0, $1}, [$2];", "=r,=r,r", [address], (gl.int32, gl.int32), False, 1
    )


@jit
def zeros(COUNT: gl.constexpr, DTYPE: gl.constexpr = gl.float32):
    registers = ()
    for _ in gl.static_range(COUNT):
        registers += (gl.to_tensor(0).to(DTYPE),)  # type: ignore[assignment]
    return registers


@jit
def fresh(x):
    """Return an int32 as a new value, so that what follows from it is not hoisted and kept in registers."""
    return _asm("mov.b32 $0, $1;", "=r,r", [x])
