# mypy: allow-untyped-defs, disable-error-code="assignment,misc,var-annotated"
"""Adding the bias to a tile's sums, applying the activation if there is one, and storing them from registers."""

from floorline.kernels.grouped_gemm_fp8_fp4.hopper import fp4
from floorline.kernels.grouped_gemm_fp8_fp4.hopper.pipeline import own_first_row, tile_row
from floorline.kernels.parts import ptx
from floorline.kernels.runtime.gluon import gl, jit


@jit
def load_biases(params, expert, tile, S: gl.constexpr):
    biases, first_row = (), own_first_row(S)
    for m in gl.static_range(4 * (params.bias is not None)):
        row = first_row + tile_row(0, 0, m, S)
        within = tile * S.segment_rows + row % S.segment_rows
        address = params.bias + expert.to(gl.int64) * params.bias_stride + (row // S.segment_rows * params.n + within)
        biases += (gl.load(address, within < params.n, 0.0),)
    return biases


@jit
def _store_row(target, values, biases, limit, alpha, up_offset, pred):
    """Finish and store a thread's four sums for one row."""
    if len(biases):
        values = [values[m] + biases[m].to(gl.float32) for m in (0, 1, 2, 3)]
    if alpha is not None:
        low = fp4.swiglu(values[0], values[1], limit, alpha, up_offset, fp4.GAIN)
        high = fp4.swiglu(values[2], values[3], limit, alpha, up_offset, fp4.GAIN)
        ptx.st_global(target, (ptx.cvt_bf16x2(low, high),), pred)
    else:
        ptx.st_global(target, (ptx.cvt_bf16x2(values[0], values[1]), ptx.cvt_bf16x2(values[2], values[3])), pred)


@jit
def _store_16_rows(corner, stride, first, rows, own_rows, acc0, acc1, biases, limit, alpha, up_offset):
    if first < rows:
        for i in gl.static_range(4):
            row = first + i // 2 * 8 + i % 2
            values = (acc0[i + (i & 2)], acc0[i + (i & 2) + 2], acc1[i + (i & 2)], acc1[i + (i & 2) + 2])
            _store_row(ptx.mad_wide(corner, 2 * row, stride), values, biases, limit, alpha, up_offset, row < own_rows)


@jit
def store_tile(params, acc0, acc1, biases, work, tile, S: gl.constexpr):
    thread = ptx.thread_index()
    OUTPUTS: gl.constexpr = 2 if S.gated else 4  # of a thread in a row
    column, own_row = (tile * (S.columns // 4) + (thread >> 2)) * OUTPUTS, 2 * (thread & 3)
    width = params.n * S.segments // 2 if S.gated else params.n
    corner = (params.out + ((work.first_row + own_row).to(gl.int64) * params.out_stride + column)).to(gl.int64)
    own_rows = gl.where(column < width, work.rows - own_row, 0)
    for i in gl.static_range(0, S.rows // 2, 8):
        _store_16_rows(
            corner, params.out_stride, gl.to_tensor(2 * i), work.rows, own_rows, acc0[i : i + 8], acc1[i : i + 8],
            biases, params.limit, params.alpha, params.up_offset,
        )  # fmt: skip
