# mypy: allow-untyped-defs
"""The persistent, warp-specialised GEMM of bf16 activations and FP4 weights, which `moe` launches too.

Hopper has no FP4 or block-scaled MMA, and the weights are exact in bf16. Memory binds a tile of up to 32 rows, and the
tensor cores a taller one. One or two warpgroups multiply, and a last one has three loaders and the scheduler.

    barrier       arrives                                                           waits
    work_full     the scheduler                                                     every other warp
    work_empty    every other warp, having read the work; the weights' loader late  the scheduler
    full[stage]   each lane of the loaders, when its copies have landed             consumers
    empty[stage]  each consumer warp, when it has done with the stage               loaders
"""

from typing import Any, NamedTuple

from floorline.kernels.grouped_gemm_fp8_fp4.hopper.config import BOX_K, BOX_ROWS, SLAB, Config, configure
from floorline.kernels.grouped_gemm_fp8_fp4.hopper.consumer import consume
from floorline.kernels.grouped_gemm_fp8_fp4.hopper.producer import LOADERS, produce
from floorline.kernels.grouped_gemm_fp8_fp4.hopper.scheduler import schedule
from floorline.kernels.grouped_gemm_fp8_fp4.plan import CONSUMER_COLUMNS, LINE, Plan, Problem, span
from floorline.kernels.parts import ptx
from floorline.kernels.runtime.gluon import gl, jit, tma_descriptor
from floorline.kernels.runtime.launch import Launch, constant_argument
from floorline.kernels.runtime.tensor_meta import TensorMeta

LINE_BYTES = gl.constexpr(LINE)


class Params(NamedTuple):
    a: Any
    w_scale: Any
    bias: Any
    offsets: Any
    row_tokens: Any
    counter: Any
    out: Any
    m: Any
    experts: Any
    n: Any  # rows of weights in one segment of an expert
    span: Any
    bias_stride: Any
    out_stride: Any
    limit: Any
    alpha: Any
    up_offset: Any


class Tensors(NamedTuple):
    w: TensorMeta
    w_scale: TensorMeta
    bias: TensorMeta | None
    offsets: TensorMeta
    out: TensorMeta
    workspace: TensorMeta


class Lines(NamedTuple):
    """The lines of the workspace on which the operands start, or 0 for one that is a tensor of its own.

    Activations that are not gathered must start on line 0, where their TMA descriptor does.
    """

    a: int
    counter: int
    offsets: int = 0
    row_tokens: int = 0
    out: int = 0


@jit
def _at(base, line, DTYPE: gl.constexpr):
    return (base.to(gl.int64) + line.to(gl.int64) * LINE_BYTES).to(gl.pointer_type(DTYPE))


@jit
def _supply(params, S: gl.constexpr):
    role = ptx.warp_index() - S.consumer_warps
    for loader in gl.static_range(LOADERS):
        if role == loader:
            produce(params, loader, S)
    if role == LOADERS:
        schedule(params, S)


_LINES = [f"{name}_line" for name in Lines._fields]


@jit(do_not_specialize=["offsets", *_LINES, "m", "experts", "n", "span", "bias_stride", "out_stride"])
def grouped_stream_kernel(
    A, W, w_scale, bias, offsets, out, workspace, a_line, counter_line, offsets_line, row_tokens_line, out_line,
    m, experts, n, span, bias_stride, out_stride, limit, alpha, up_offset, S: gl.constexpr,
):  # fmt: skip
    """A and W are TMA descriptors, which `producer.py` finds by their places. Being the largest allocation, `smem` is
    at `ptx.shared_base()`."""
    smem = gl.allocate_shared_memory(
        gl.int32, [S.smem_bytes // 128 + 1, 1, 32], gl.SwizzledSharedLayout(1, 1, 1, [1, 0])
    )
    params = Params(
        _at(workspace, a_line, gl.bfloat16), w_scale, bias, _at(offsets, offsets_line, gl.int32),
        _at(workspace, row_tokens_line, gl.int32), _at(workspace, counter_line, gl.int32),
        _at(out, out_line, gl.bfloat16), m, experts, n, span, bias_stride, out_stride, limit, alpha, up_offset,
    )  # fmt: skip
    if ptx.thread_index() == 0:
        for stage in gl.static_range(S.stages):
            ptx.mbarrier_init(ptx.shared_base() + S.full + 8 * stage, 32 * LOADERS)
            ptx.mbarrier_init(ptx.shared_base() + S.empty + 8 * stage, S.consumer_warps)
        ptx.mbarrier_init(ptx.shared_base() + S.work_full, 1)
        ptx.mbarrier_init(ptx.shared_base() + S.work_empty, S.consumer_warps + LOADERS)
    gl.warp_specialize([(consume, (params, S)), (_supply, (params, S))], [4], [S.producer_registers])
    smem._keep_alive()


def _weights_map(w: TensorMeta, plan: Plan, gated: bool, segments: int) -> Any:
    """Describe the weights with the bits of a row's number as axes. A box is then a slab in the order that
    `pipeline.weights_offset` expects, in which the eight rows of an `ldmatrix` share no bank."""
    experts, n, row = w.shape
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]
    if gated:
        unit, half = (2, 1) if segments == 1 else (1, n // 2)
        blocks = (experts * n - (segments - 1) * half) // (32 * unit)
        sizes, strides, box = (blocks, 2, 8, 4), (32 * unit, half, unit, 8 * unit), (1, 2, 8, 4)
    else:
        sizes, strides, box = (4, experts * n // 4), (1, 4), (4, SLAB // 4)
    view = w.viewed((*sizes, row), (*[each * row for each in strides], 1))
    return tma_descriptor(view, *box, plan.depth // 2)


@constant_argument
def _config_argument(k: int, experts: int, plan: Plan, gated: bool, segments: int) -> Config:
    return Config._make(map(gl.constexpr, configure(k, experts, plan, gated, segments)))


def gemm_launch(
    problem: Problem,
    plan: Plan,
    tensors: Tensors,
    lines: Lines,
    out_stride: int,
    activation: tuple[float | None, float, float] | None = None,
    interleaved: bool = True,
) -> Launch:
    """An `activation`, which is the limit, alpha and the offset of `up`, makes it the first GEMM of `moe`."""
    gated, segments = activation is not None, 1 if interleaved else 2
    rows = tensors.workspace.viewed((problem.length, 2 * problem.k), (2 * problem.k, 1))
    maps = (tma_descriptor(rows, BOX_ROWS, 2 * BOX_K), _weights_map(tensors.w, plan, gated, segments))
    sizes = (problem.length, problem.experts, problem.n // segments, span(problem, plan))
    strides = (tensors.bias.strides[0] if tensors.bias else 0, out_stride)
    config = _config_argument(problem.k, problem.experts, plan, gated, segments)
    arguments = (*maps, *tensors[1:], *lines, *sizes, *strides, *(activation or (None,) * 3), config)
    consumers = plan.columns // CONSUMER_COLUMNS
    options = {"num_warps": 4 * consumers, "maxnreg": 168 if consumers == 2 else 128, "launch_pdl": True}
    return Launch(grouped_stream_kernel, (plan.programs, 1, 1), arguments, options)
