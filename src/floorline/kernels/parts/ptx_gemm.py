# mypy: allow-untyped-defs
"""PTX for the dense products, in bf16 or fp16. As in `ptx.py`, a scalar may differ between threads."""

from floorline.kernels.parts.ptx import _FLOATS, _asm, _asm_x4
from floorline.kernels.runtime.gluon import constexpr_function, gl, jit


@constexpr_function
def in_every_cta(ctas):
    """Return the `cga_layout` of a matrix of which each CTA of a cluster has its own copy."""
    return [[0, 0]] * (ctas.bit_length() - 1)


@constexpr_function
def _word_layouts(warps, ctas):
    cga = in_every_cta(ctas)
    return gl.SwizzledSharedLayout(1, 1, 1, [1, 0], cga), gl.BlockedLayout([1, 1], [1, 32], [warps, 1], [1, 0], cga)


@jit
def allocate_shared(BYTES: gl.constexpr):
    """Give the kernel its only allocation, which `ptx.shared_base` addresses. Its last 128 bytes are not for use."""
    LAYOUTS: gl.constexpr = _word_layouts(gl.num_warps(), gl.num_ctas())
    smem = gl.allocate_shared_memory(gl.int32, [BYTES // 128, 1, 32], LAYOUTS[0])
    # One store goes through Gluon, which otherwise sees no use of shared memory and declares none.
    smem.index(BYTES // 128 - 1).store(gl.full([1, 32], 0, gl.int32, LAYOUTS[1]))
    return smem


@constexpr_function
def type_name(dtype):
    return "bf16" if dtype.is_bf16() else "f16"


@jit
def unpack(word, DTYPE: gl.constexpr):
    """Return the two 16-bit floats of a word, in fp32."""
    if gl.bfloat16 == DTYPE:
        return (word << 16).to(gl.float32, bitcast=True), (word & -65536).to(gl.float32, bitcast=True)
    else:
        TEXT: gl.constexpr = "{ .reg .b16 a, b; mov.b32 {a, b}, $2; cvt.f32.f16 $0, a; cvt.f32.f16 $1, b; }"
        return gl.inline_asm_elementwise(TEXT, "=r,=r,r", [word], (gl.float32, gl.float32), True, 1)


@jit
def mma(a, b, c, SHAPE: gl.constexpr, TYPE: gl.constexpr):
    """Return a times b plus c, of which a thread holds 4, 2 and 4 registers."""
    FORM: gl.constexpr = "mma.sync.aligned." + SHAPE + ".row.col.f32." + TYPE + "." + TYPE + ".f32 "
    TEXT: gl.constexpr = FORM + "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};"
    operands = [a[0], a[1], a[2], a[3], b[0], b[1], c[0], c[1], c[2], c[3]]
    return gl.inline_asm_elementwise(TEXT, "=r,=r,=r,=r" + ",r" * 10, operands, _FLOATS, True, 1)


@jit
def ld_shared_f32x4(address):
    return _asm_x4("ld.shared.v4.b32 {$0, $1, $2, $3}, [$4];", "r", [address], _FLOATS)


@jit
def exit_thread():
    _asm("exit; // $0", "=r", [])


@jit
def tma_prefetch(tensor_map, row, column, pred):
    """Ask L2 for a box, in each thread where `pred` holds."""
    TEXT: gl.constexpr = "@$4 cp.async.bulk.prefetch.tensor.2d.L2.global [$1, {$2, $3}]; // $0"
    _asm(TEXT, "=r,l,r,r,b", [tensor_map, column, row, pred])
