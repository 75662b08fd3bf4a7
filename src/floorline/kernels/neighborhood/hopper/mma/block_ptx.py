# mypy: allow-untyped-defs
"""The instructions for one block of 16 keys, in a few long pieces of PTX.

Triton's time to compile grows with the number of operations, and a kernel has over a hundred such blocks.
"""

from floorline.kernels.runtime.gluon import constexpr_function, gl, jit


@constexpr_function
def _registers(first: int, count: int) -> str:
    return "{" + ", ".join(f"${i}" for i in range(first, first + count)) + "}"


@constexpr_function
def _mma_text(is_pv: bool, dtype: str) -> str:
    """Write four products. Those of QK share a result, and those of PV their B. Results, C, A and B are in order."""
    floats = 16 if is_pv else 4
    lines = []
    for i in range(4):
        result, c, b = (4 * i, floats + 4 * i, 0) if is_pv else (0, 0 if i else floats, 2 * i)
        operands = (result, 4), (2 * floats + 4 * i, 4), (2 * floats + 16 + b, 2), (c, 4)
        lists = ", ".join(_registers(*each) for each in operands)
        lines.append(f"mma.sync.aligned.m16n8k16.row.col.f32.{dtype}.{dtype}.f32 {lists};")
    return " ".join(lines)


@constexpr_function
def _load_text(offset: int, transposed: bool) -> str:
    form = "ldmatrix.sync.aligned.m8n8.x4" + ".trans" * transposed + ".shared.b16"
    loads = (f"xor.b32 at, $16, {32 * i}; {form} {_registers(4 * i, 4)}, [at + {offset}];" for i in range(4))
    return "{ .reg .b32 at; " + " ".join(loads) + " }"


@constexpr_function
def _constraints(results: int, operands: int) -> str:
    return ",".join(["=r"] * results + ["r"] * operands)


@constexpr_function
def _types(words: int, floats: int) -> tuple[gl.dtype, ...]:
    return (gl.int32,) * words + (gl.float32,) * floats


@jit
def load(address, OFFSET: gl.constexpr, TRANSPOSED: gl.constexpr):
    """Load 64 channels of 16 swizzled vectors as A operands, 4 words for each 16 channels."""
    TEXT: gl.constexpr = _load_text(OFFSET, TRANSPOSED)
    return gl.inline_asm_elementwise(TEXT, _constraints(16, 1), [address], _types(16, 0), is_pure=False, pack=1)


@jit
def qk(q, k, scores, DTYPE: gl.constexpr):
    """Add the products over 64 channels to a block's 4 scores."""
    TEXT: gl.constexpr = _mma_text(False, DTYPE)
    return gl.inline_asm_elementwise(TEXT, _constraints(4, 28), scores + k + q, _types(0, 4), is_pure=False, pack=1)


@jit
def pv(probs, v, acc, DTYPE: gl.constexpr):
    """Add a block's values to the 16 sums of 64 channels."""
    TEXT: gl.constexpr = _mma_text(True, DTYPE)
    return gl.inline_asm_elementwise(TEXT, _constraints(16, 34), acc + v + probs, _types(0, 16), is_pure=False, pack=1)
