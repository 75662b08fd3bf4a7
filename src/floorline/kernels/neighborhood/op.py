"""`neighborhood_attention_3d`: its contract, checks and self-test."""

import functools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from floorline.kernels.neighborhood import plan, reference, spec
from floorline.kernels.runtime.op import Op
from floorline.kernels.runtime.overrides import OVERRIDES, Overrides
from floorline.kernels.runtime.tensor_meta import HALF_DTYPES, require_number

MAX_HEAD_SIZE = 128
MAX_VECTORS = 2**31 - 2**10  # B x T x Y x X x H; programs and coordinates are counted in 32 bits
MAX_WINDOW = 1023  # along an axis; so are a halo's keys


def neighborhood_attention_3d(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    kernel_size: Sequence[int],
    *,
    scale: float | None = None,
    out: Tensor | None = None,
    workspace: Tensor | None = None,
) -> Tensor:
    """Attention in which each token of a 3D grid sees a box of tokens around it, as in NATTEN's `na3d`.

    On an axis of length L with window w, position i sees [s, s + w), where s = clamp(i - w // 2, 0, L - w). So the
    window slides inward at the borders and never shrinks. There is no dilation, stride or causality.

    Args:
        q, k, v: [B, T, Y, X, H, D], bf16 or fp16, with D up to 128. B and H may be 0. The last dimension must be
            contiguous; the others may have any stride, as crops and views of a packed QKV buffer do.
        kernel_size: (kt, ky, kx), each odd and no larger than its axis.
        scale: multiplies the scores. None means D^-0.5.
        out: like q, to write into. It must not overlap q, k or v.
        workspace: unused, since the op allocates nothing but its output.

    A NaN or an infinity in v can spread to queries up to a tile's width outside its window. The fastest kernels need
    D = 64, or 128 if kt is at most 3, and every vector at an address divisible by 16.
    """
    if not isinstance(kernel_size, tuple | list) or any(isinstance(size, bool | float) for size in kernel_size):
        raise TypeError(f"kernel_size: must be three integers (kt, ky, kx), got {kernel_size!r}")
    if len(kernel_size) != 3:
        raise ValueError(f"kernel_size: must be three integers (kt, ky, kx), got {kernel_size!r}")
    return _OP([q, k, v, out, workspace], (*kernel_size, scale))[_OUT]


def _check(args: plan.Args) -> None:
    args.q.require(["B", "T", "Y", "X", "H", "D"], HALF_DTYPES)
    args.k.require(args.q.shape, [args.q.dtype])
    args.v.require(args.q.shape, [args.q.dtype])
    window, grid = (args.kt, args.ky, args.kx), args.q.shape[1:4]
    if not all(isinstance(size, int) for size in window):
        raise TypeError(f"kernel_size: must be three integers (kt, ky, kx), got {window!r}")
    if not all(size % 2 and 0 < size <= MAX_WINDOW for size in window):
        raise ValueError(f"kernel_size: each size must be odd and from 1 to {MAX_WINDOW}, got {window}")
    for axis, length, size in zip("TYX", grid, window, strict=True):
        if length < size:
            raise ValueError(
                f"kernel_size: the window {window} exceeds q's grid {grid}: {axis} is {length}, under {size}"
            )
    if not 1 <= args.q.shape[5] <= MAX_HEAD_SIZE:
        raise ValueError(f"q: head size must be from 1 to {MAX_HEAD_SIZE}, got {args.q.shape[5]}")
    if math.prod(args.q.shape[:5]) > MAX_VECTORS:
        raise ValueError(f"q: B x T x Y x X x H may not exceed {MAX_VECTORS}, got shape {list(args.q.shape)}")
    if args.scale is not None:
        require_number("scale", args.scale)


def _problem(args: plan.Args) -> plan.Problem:
    native = not any(
        meta.misalignment or any(stride % 8 for stride in meta.strides[:-1]) or max(meta.strides[2:4]) >= 2**30
        for meta in (args.q, args.k, args.v, args.out)
    )
    batch, frames, rows, columns, heads, size = args.q.shape
    window, fp16 = (args.kt, args.ky, args.kx), args.q.dtype == torch.float16
    return plan.Problem(batch, (frames, rows, columns), heads, size, window, native, fp16)


def _selftest(device: torch.device) -> Callable[[], Tensor]:
    """Build a call on a ragged grid. The plan under test sets the window, the head size and the dtype."""

    @functools.cache
    def arguments() -> tuple[Tensor, Tensor, Tensor, plan.Triple]:
        tested, generator = (OVERRIDES.get() or Overrides()).plan, torch.Generator(device).manual_seed(0)
        grid = [size + more for size, more in zip(tested.window, (11, 16, 22), strict=True)]
        dtype = torch.float16 if tested.fp16 else torch.bfloat16
        q, k, v = torch.randn(3, 2, *grid, 2, tested.size, generator=generator, device=device, dtype=dtype)
        return q, k, v, tested.window

    return lambda: neighborhood_attention_3d(*arguments())


_OP = Op(
    name="neighborhood",
    arguments=plan.Args,
    outputs=("out",),
    check=_check,
    output_specs=lambda args: [(args.q.shape, args.q.dtype)],
    problem=_problem,
    planner=plan,
    reference=lambda args: reference.attend(
        q=args.q, k=args.k, v=args.v, kt=args.kt, ky=args.ky, kx=args.kx, scale=args.scale, out=args.out
    ),
    max_length=lambda problem: MAX_VECTORS // max(1, math.prod(problem.grid) * problem.heads),
    selftest=_selftest,
    matmul_flops=lambda args: spec.flops(args.q.shape, (args.kt, args.ky, args.kx)),
)
_OUT = _OP.names.index("out")
