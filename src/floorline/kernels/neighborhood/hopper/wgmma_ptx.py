# mypy: allow-untyped-defs
"""`wgmma` on tuples of registers. Gluon's own takes only powers of two, and a window of 11 takes steps of 56 keys.

A thread's part of a result is 4 floats for each 8 columns: two of a row in the warp's upper 8 rows, then two of a row
in its lower 8. B is vectors in shared memory, swizzled as in parts/ptx.py, in runs of 8 that start at a multiple of 8.
"""

from floorline.kernels.parts.ptx import VECTOR
from floorline.kernels.runtime.gluon import constexpr_function, gl, jit


@constexpr_function
def _registers(first: int, count: int) -> str:
    return "{" + ", ".join(f"${i}" for i in range(first, first + count)) + "}"


@constexpr_function
def _text(floats: int, steps: int, offset: int, gap: int, is_pv: bool, dtype: str) -> str:
    """Write `steps` products of depth 16. Those of QK overwrite the result; those of PV add, and transpose B."""
    a = floats * (1 + is_pv)  # the first operand of A
    high = 1 << 30 | gap // 16  # the descriptor's swizzle, and the distance from one run of vectors to the next
    lines = ["{ .reg .b32 low; .reg .b64 b;"]
    for i in range(steps):
        start = offset + i * (2 * gap if is_pv else 32)
        lines += [
            f"add.u32 low, ${a + 4 * steps}, {start // 16}; mov.b64 b, {{low, {high}}};",
            f"wgmma.mma_async.sync.aligned.m64n{2 * floats}k16.f32.{dtype}.{dtype} {_registers(0, floats)},",
            f"{_registers(a + 4 * i, 4)}, b, {int(is_pv or i > 0)}, 1, 1, {int(is_pv)};",
        ]
    return " ".join([*lines, "}"])


@constexpr_function
def _constraints(floats: int, in_place: bool, words: int) -> str:
    return ",".join(["=r"] * floats + [str(i) for i in range(floats if in_place else 0)] + ["r"] * words)


@constexpr_function
def _floats(count: int) -> tuple[gl.dtype, ...]:
    return (gl.float32,) * count


@constexpr_function
def _wait_text(pending: int) -> str:
    return f"wgmma.wait_group.sync.aligned {pending};"


@jit
def _asm(TEXT: gl.constexpr, FLOATS: gl.constexpr, in_place, words):
    CONSTRAINTS: gl.constexpr = _constraints(FLOATS, len(in_place) > 0, len(words))
    return gl.inline_asm_elementwise(TEXT, CONSTRAINTS, in_place + words, _floats(FLOATS), is_pure=False, pack=1)


@jit
def descriptor(address):
    """Return the low word of the descriptor of the vectors at a warp-uniform address."""
    return (address & 0x3FFFF) >> 4 | 64 << 16


@jit
def fence():
    """Order earlier writes of registers before the products that follow."""
    gl.inline_asm_elementwise("wgmma.fence.sync.aligned; // $0", "=r", [], gl.int32, is_pure=False, pack=1)


@jit
def commit():
    gl.inline_asm_elementwise("wgmma.commit_group.sync.aligned; // $0", "=r", [], gl.int32, is_pure=False, pack=1)


@jit
def wait(PENDING: gl.constexpr, result):
    """Return `result` once no more than PENDING committed groups are left."""
    return _asm(_wait_text(PENDING), len(result), result, ())


@jit
def qk(q, k, KEYS: gl.constexpr, DTYPE: gl.constexpr):
    """Start the product of `q`, which is 16 words, with the KEYS keys at the descriptor `k`."""
    q += (k,)
    return _asm(_text(KEYS // 2, 4, 0, 8 * VECTOR, False, DTYPE), KEYS // 2, (), q)


@jit
def pv(acc, probs, v, OFFSET: gl.constexpr, GAP: gl.constexpr, DTYPE: gl.constexpr):
    """Start adding `probs`, 4 words for each 16 keys, times the values from OFFSET past `v`, in runs GAP apart."""
    probs += (v,)
    return _asm(_text(len(acc), len(probs) // 4, OFFSET, GAP, True, DTYPE), len(acc), acc, probs)
