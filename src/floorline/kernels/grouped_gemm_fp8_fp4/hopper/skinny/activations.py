# mypy: allow-untyped-defs, disable-error-code="assignment,misc,var-annotated"
"""From global memory to the operands B of `mma.sync`. A thread takes one group of 32 from each chunk of one row."""

from floorline.kernels.grouped_gemm_fp8_fp4.hopper import fp4
from floorline.kernels.parts import ptx
from floorline.kernels.runtime.gluon import gl, jit

_MULTIPLY = gl.constexpr("mul.rn.bf16x2 $0, $1, $2;")
# Four e4m3 to two pairs of bf16, by way of fp16 and fp32, since Hopper has no shorter one.
_WIDEN = gl.constexpr(
    "{.reg .b32 both; .reg .b16 half<2>, a, b; .reg .f32 x, y; mov.b32 {half0, half1}, $2;"
    + "".join(
        f"cvt.rn.f16x2.e4m3x2 both, half{i}; mov.b32 {{a, b}}, both;"
        f"cvt.f32.f16 x, a; cvt.f32.f16 y, b; cvt.rn.bf16x2.f32 ${i}, y, x;"
        for i in range(2)
    )
    + "}"
)


@jit
def load_group(params, row, group, wanted, S: gl.constexpr):
    """Start loading a group, or zeros: eight words of e4m3 and their scale."""
    source = params.a + row.to(gl.int64) * params.a_stride + 32 * group
    scale = params.a_scale + row.to(gl.int64) * params.scale_stride + (group >> S.activation_group // 64)
    words = ptx.ld_global_v4(source, wanted, "") + ptx.ld_global_v4(source + 16, wanted, "")
    words += (gl.load(scale, wanted, 0).to(gl.int32),)
    return words


@jit
def to_operands(words):
    """Turn what `load_group` returned into 16 pairs of bf16, in `fp4.py`'s order and with its gain."""
    pairs, scaled = (), ()
    factor = ptx.prmt(fp4.activation_factor(words[8]).to(gl.int32, bitcast=True), 0, 0x3232)
    for i in gl.static_range(8):
        codes = ptx.prmt(words[i // 2 * 2], words[i // 2 * 2 + 1], 0x7362 if i % 2 else 0x5140)
        pairs += gl.inline_asm_elementwise(_WIDEN, "=r,=r,r", [codes], (gl.int32, gl.int32), True, 1)
    for i in gl.static_range(16):
        scaled += (gl.inline_asm_elementwise(_MULTIPLY, "=r,r,r", [pairs[i], factor], gl.int32, True, 1),)
    return scaled
