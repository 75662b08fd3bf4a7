# mypy: allow-untyped-defs
# ruff: noqa: RUF005
"""QK and PV over half of a step's channels, as one group of wgmmas each. `parts/wgmma.py` describes fragments."""

from floorline.kernels.parts.wgmma import _descriptor, _group, _registers
from floorline.kernels.runtime.gluon import constexpr_function, gl, jit
from floorline.kernels.sparse_mla.hopper.persistent.pipeline import TILE_BYTES
from floorline.kernels.sparse_mla.hopper.registers import repeated


@constexpr_function
def _constraints(results, given, words):
    return ",".join(["=f"] * results + [*map(str, range(given))] + ["r"] * words)


@constexpr_function
def _qk_ptx(given):
    lines = []
    for k in range(16):
        offset, operands = k // 4 * TILE_BYTES.value + k % 4 * 32, f"{_registers(0, 32)}, a, b, {int(given + k > 0)}"
        lines += [
            _descriptor("a", 32 + given, offset, 128, 0) + _descriptor("b", 33 + given, offset, 128, 0),
            f"wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {operands}, 1, 1, 0, 0;",
        ]
    return _group(lines), _constraints(32, given, 2)


@jit
def wgmma_qk(scores, q, keys):
    """Start and commit `scores` + Q K', where an empty `scores` means zeros."""
    PTX: gl.constexpr = _qk_ptx(len(scores))
    return gl.inline_asm_elementwise(PTX[0], PTX[1], scores + (q >> 4, keys >> 4), repeated(gl.float32, 32), False, 1)


@constexpr_function
def _pv_ptx(words):
    lines, a = [], 256
    for first in (0, 64):  # 128 columns each: with four warpgroups, ptxas has too few registers for 256
        for k in range(4):
            if words == 1:
                lines.append(_descriptor("a", a, 32 * k, 128, 0))
            operands = "a, b, 1, 1, 1, 0, 1" if words == 1 else f"{_registers(a + 4 * k, 4)}, b, 1, 1, 1, 1"
            lines += [
                _descriptor("b", a + words, first // 32 * TILE_BYTES.value + 2048 * k, 128, TILE_BYTES.value),
                f"wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16 {_registers(first, 64)}, {operands};",
            ]
    return _group(lines), _constraints(128, 128, words + 1)


@jit
def wgmma_pv(acc, probs, values):
    """Start and commit `acc` + P V. `probs` is a fragment, or holds only a tile's address over 16."""
    PTX: gl.constexpr = _pv_ptx(len(probs))
    operands = acc + probs + (values >> 4,)
    return gl.inline_asm_elementwise(PTX[0], PTX[1], operands, repeated(gl.float32, 128), False, 1)
