# mypy: allow-untyped-defs
"""Groups of four wgmmas, whose A operands and accumulators are tuples of registers.

B has a row of 128 bytes for each head, under the swizzle of `parts/ptx.py`.
"""

from floorline.kernels.runtime.gluon import constexpr_function, gl, jit
from floorline.kernels.sparse_mla.hopper.registers import repeated

_DESCRIPTOR = gl.constexpr(1 << 62 | 1024 // 16 << 32 | 1 << 16)  # that swizzle, and the stride of eight rows


@constexpr_function
def _registers(first, count):
    return "{" + ", ".join(f"${first + i}" for i in range(count)) + "}"


@constexpr_function
def _tied(results, given):
    return ",".join(["=f"] * results + [*map(str, range(given))])


@constexpr_function
def _group_ptx(heads, tiles, given, offset):
    results, lines = tiles * heads // 2, ["{ .reg .b32 low, high; .reg .b64 b; wgmma.fence.sync.aligned;"]
    for i in range(4):
        tile, k_step = (i, 0) if tiles > 1 else (0, i)
        acc, a = _registers(tile * heads // 2, heads // 2), _registers(results + given + 4 * i, 4)
        lines += [
            f"add.u64 b, ${results + given + 16}, {offset // 16 + 2 * k_step};",
            f"wgmma.mma_async.sync.aligned.m64n{heads}k16.f32.bf16.bf16 {acc}, {a}, b, {int(given + i > 0)}, 1, 1, 0;",
        ]
    return " ".join([*lines, "wgmma.commit_group.sync.aligned; }"]), _tied(results, given) + ",r" * 16 + ",l"


@jit
def descriptor(address):
    return (address >> 4 & 0x3FFF).to(gl.int64) | _DESCRIPTOR


@jit
def wgmma_x4(acc, a, b, OFFSET: gl.constexpr, HEADS: gl.constexpr, TILES: gl.constexpr):
    """Start four wgmmas with the 16 registers of `a`, and B at OFFSET bytes from the descriptor `b`.

    With one tile they are four steps along K, and an empty `acc` means zeros. With four tiles they share one step.
    """
    PTX: gl.constexpr = _group_ptx(HEADS, TILES, len(acc), OFFSET)
    return gl.inline_asm_elementwise(PTX[0], PTX[1], acc + a + (b,), repeated(gl.float32, TILES * HEADS // 2), False, 1)


@jit
def wgmma_wait_until(PENDING: gl.constexpr):
    """Wait for all groups but the newest PENDING, which frees their A registers."""
    gl.inline_asm_elementwise("wgmma.wait_group.sync.aligned $1; // $0", "=r,n", [PENDING], gl.int32, False, 1)


@jit
def wgmma_wait(acc):
    CONSTRAINTS: gl.constexpr = _tied(len(acc), len(acc))
    DTYPES: gl.constexpr = repeated(gl.float32, len(acc))
    return gl.inline_asm_elementwise("wgmma.wait_group.sync.aligned 0;", CONSTRAINTS, acc, DTYPES, False, 1)
