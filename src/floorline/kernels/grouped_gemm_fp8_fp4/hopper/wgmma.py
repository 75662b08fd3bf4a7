# mypy: allow-untyped-defs
"""`wgmma` on a thread's own registers, held in tuples. Gluon's takes only powers of two for its columns."""

from floorline.kernels.runtime.gluon import constexpr_function, gl, jit


@constexpr_function
def _text(registers: int) -> str:
    """The operands are the accumulator, the same again, eight words of A, and the low word of B's descriptor."""
    acc, text = ", ".join(f"${i}" for i in range(registers)), "{.reg .b32 low; .reg .b64 b;"
    for half in (0, 1):
        a = ", ".join(f"${2 * registers + 4 * half + i}" for i in range(4))
        # 0x40000040: rows of 128 bytes, swizzled, in groups of 1024.
        text += f"add.s32 low, ${2 * registers + 8}, {2 * half}; mov.b64 b, {{low, 0x40000040}};"
        text += f"wgmma.mma_async.sync.aligned.m64n{2 * registers}k16.f32.bf16.bf16 {{{acc}}}, {{{a}}}, b, 1, 1, 1, 0;"
    return text + "}"


@constexpr_function
def _in_place(registers: int, words: int) -> str:
    return ",".join(["=f"] * registers + [str(i) for i in range(registers)] + ["r"] * words)


@constexpr_function
def _floats(count: int):
    return (gl.float32,) * count


@jit
def wgmma_k32(acc, upper, lower, descriptor):
    """Start adding 32 of K. `upper` and `lower` are the four pairs of a thread's rows g and g + 8 of A."""
    a = (upper[0], lower[0], upper[1], lower[1], upper[2], lower[2], upper[3], lower[3], descriptor)
    return gl.inline_asm_elementwise(_text(len(acc)), _in_place(len(acc), 9), acc + a, _floats(len(acc)), False, 1)


@jit
def wgmma_fence():
    gl.inline_asm_elementwise("wgmma.fence.sync.aligned; // $0", "=r", [], gl.int32, False, 1)


@jit
def wgmma_commit_and_wait(PENDING: gl.constexpr):
    TEXT: gl.constexpr = "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned $1; // $0"
    gl.inline_asm_elementwise(TEXT, "=r,n", [PENDING], gl.int32, False, 1)


@jit
def pinned(acc):
    """Return an accumulator unchanged. LLVM moves no write of it below here, and no read above."""
    return gl.inline_asm_elementwise("", _in_place(len(acc), 0), acc, _floats(len(acc)), False, 1)
