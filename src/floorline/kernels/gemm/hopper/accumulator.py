# mypy: allow-untyped-defs
"""An accumulator whose width is chosen at run time, so that one compiled kernel has every tile shape.

Gluon's `wgmma` takes a power of two of columns, known when it compiles. Here the accumulator is an array of PTX
registers, `acc`, that only these functions name, and a `wgmma` of any width takes the first of them. A second
array, `held`, keeps a finished tile in 16 bits while the next is summed.

A warpgroup has BLOCKS blocks of 64 rows. Each is cut into chunks of 32 columns, of which a thread holds 16 values.
"""

from floorline.kernels.gemm.tiling import MAX_COLUMNS
from floorline.kernels.parts.ptx import _asm
from floorline.kernels.parts.ptx_gemm import type_name
from floorline.kernels.runtime.gluon import constexpr_function, gl, jit

CHUNK = gl.constexpr(32)  # columns
_BLOCK_CHUNKS = gl.constexpr((MAX_COLUMNS[128] // 32, MAX_COLUMNS[256] // 32))


@constexpr_function
def block_chunks(blocks):
    return _BLOCK_CHUNKS.value[blocks - 1]


@constexpr_function
def _multiply_text(width, blocks, kind):
    lines = ["{ .reg .b32 low; .reg .b64 a, b; wgmma.fence.sync.aligned;"]
    for k in range(4 if width else 0):
        for block in range(blocks):
            # A matrix descriptor counts in 16 bytes. Its high word says: swizzled by 128, with 1024 to 8 rows.
            lines.append(f"add.u32 low, $1, {512 * block + 2 * k}; mov.b64 a, {{low, 0x40000040}};")
            lines.append(f"add.u32 low, $2, {2 * k}; mov.b64 b, {{low, 0x40000040}};")
            registers = ", ".join(f"acc{16 * block_chunks(blocks) * block + i}" for i in range(width // 2))
            form = f"wgmma.mma_async.sync.aligned.m64n{width}k16.f32.{kind}.{kind}"
            lines.append(f"{form} {{{registers}}}, a, b, {1 if k else '$3'}, 1, 1, 0, 0;")
    return "\n".join([*lines, "wgmma.commit_group.sync.aligned; } // $0"])


@constexpr_function
def _read_held_text():
    """Return a jump table, since registers have no index."""
    labels = ", ".join(f"chunk{chunk}" for chunk in range(8))
    lines = [f"{{ chunks: .branchtargets {labels}; brx.idx.uni $8, chunks;"]
    for chunk in range(8):
        moves = "".join(f"mov.b32 ${i}, held{8 * chunk + i};" for i in range(8))
        lines.append(f"chunk{chunk}: {moves} bra.uni done;")
    return "\n".join([*lines, "done: }"])


@constexpr_function
def _hold_text(kind):
    return "".join(f"cvt.rn.{kind}x2.f32 held{i}, acc{2 * i + 1}, acc{2 * i};" for i in range(64)) + " // $0"


_VALUES, _WORDS = gl.constexpr((gl.float32,) * 16), gl.constexpr((gl.int32,) * 8)


@jit
def declare():
    """Declare both arrays. This must stand in the kernel's first basic block, so that it precedes every use."""
    _asm(".reg .f32 acc<160>; .reg .b32 held<64>; // $0", "=r", [])


@constexpr_function
def _clear_text(blocks):
    return "".join(f"mov.b32 acc{i}, 0;" for i in range(16 * blocks * block_chunks(blocks))) + " // $0"


@jit
def clear(BLOCKS: gl.constexpr):
    """Give every register a value. No sum needs that, but ptxas serialises the wgmmas of an undefined accumulator."""
    _asm(_clear_text(BLOCKS), "=r", [])


@jit
def multiply(a, b, accumulate, WIDTH: gl.constexpr, BLOCKS: gl.constexpr, DTYPE: gl.constexpr):
    """Start `acc = a @ b.T (+ acc)` as one group, for operands 64 deep. Their shared addresses count in 16 bytes."""
    _asm(_multiply_text(WIDTH, BLOCKS, type_name(DTYPE)), "=r,r,r,b", [a, b, accumulate])


@jit
def wait(OUTSTANDING: gl.constexpr):
    _asm("wgmma.wait_group.sync.aligned $1; // $0", "=r,n", [OUTSTANDING])


@constexpr_function
def _move_text(chunk):
    return "".join(f"mov.b32 ${i}, acc{16 * chunk + i};" for i in range(16))


@jit
def read(CHUNK_INDEX: gl.constexpr):
    """Return a thread's values of a chunk, which is counted through the blocks."""
    return gl.inline_asm_elementwise(_move_text(CHUNK_INDEX), "=r," * 15 + "=r", [], _VALUES, is_pure=False, pack=1)


@constexpr_function
def _add_text(chunk):
    return "".join(f"add.rn.f32 acc{16 * chunk + i}, acc{16 * chunk + i}, ${i + 1};" for i in range(16)) + " // $0"


@jit
def add(CHUNK_INDEX: gl.constexpr, values):
    _asm(_add_text(CHUNK_INDEX), "=r" + ",f" * 16, values)


@jit
def hold(DTYPE: gl.constexpr):
    """Round an accumulator of one block into `held`."""
    _asm(_hold_text(type_name(DTYPE)), "=r", [])


@jit
def read_held(chunk):
    """Return a thread's words of a chunk, which must be the same for all the warp."""
    return gl.inline_asm_elementwise(_read_held_text(), "=r," * 8 + "r", [chunk], _WORDS, is_pure=False, pack=1)
