"""Arguments that the attention kernels share. A parameter ending in _b, _h or _t is a batch, head or token stride."""

from typing import Any

import torch

from floorline.kernels.attention.plan import Args, Plan, Problem, workspace_bytes
from floorline.kernels.parts.softmax import LOG2_E
from floorline.kernels.runtime.tensor_meta import TensorMeta

# For `do_not_specialize`: these change between a server's calls, and must not cause a new compilation.
VARYING = (
    *("tiles_per_head", "whole_tiles", "num_splits", "num_items", "heads", "group", "q_len", "kv_len", "prefix_len"),
    *("num_seqs", "table_words", "valid_b", "lse_b", "lse_h", "lse_t", "window"),
)

NO_WINDOW = 2**31 - 1


def as_bthd(meta: TensorMeta) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return the sizes and strides of [batch, tokens, heads, head_dim], with one that suits TMA for a size of 1."""
    batch, tokens, heads, _ = shape = meta.shape if len(meta.shape) == 4 else (1, *meta.shape)
    b, t, h, _ = meta.strides if len(meta.shape) == 4 else (0, *meta.strides)
    return shape, (b if batch > 1 else 16, t if tokens > 1 else 16, h if heads > 1 else 16, 1)


def as_bhtd(meta: TensorMeta) -> TensorMeta:
    """View as [batch, heads, tokens, head_dim]."""
    (batch, tokens, heads, head_dim), (b, t, h, _) = as_bthd(meta)
    return meta.viewed((batch, heads, tokens, head_dim), (b, h, t, 1))


def with_strides(meta: TensorMeta | None) -> tuple[Any, ...]:
    if not meta:
        return None, None, None, None
    b, t, h, _ = as_bthd(meta)[1]
    return meta, b, h, t


def lse_arguments(args: Args) -> tuple[Any, ...]:
    """Return the lse, its batch, head and token strides, and what a logarithm in base 2 is multiplied by."""
    *_, lse_b, outer, inner = (0, *args.lse.strides) if args.lse else (0, 0, 0)  # a packed lse has no batch axis
    lse_h, lse_t = (inner, outer) if args.lse_by_token else (outer, inner)
    return args.lse, lse_b, lse_h, lse_t, 1.0 if args.lse_base2 else 1 / LOG2_E.value


def score_factors(head_size: int, scale: float | None, softcap: float | None) -> tuple[float, float | None]:
    """Return what brings a product, or under a soft cap its tanh, into base 2; and None or the factor in that tanh."""
    scale = head_size**-0.5 if scale is None else float(scale)
    return (softcap * LOG2_E.value, scale / softcap) if softcap else (scale * LOG2_E.value, None)


def scale_log2(problem: Problem, args: Args) -> float:
    return score_factors(problem.head_size, args.scale, args.softcap)[0]


def option_arguments(problem: Problem, args: Args) -> tuple[Any, ...]:
    """Return the sink, the window, and None or the factor inside the soft cap's tanh."""
    return args.sink, problem.window or NO_WINDOW, score_factors(problem.head_size, args.scale, args.softcap)[1]


def workspace_argument(problem: Problem, plan: Plan, workspace: TensorMeta, output: TensorMeta) -> TensorMeta:
    """Return the workspace. A call with none passes its output as an unused stand-in, so one binary serves both."""
    return workspace if workspace_bytes(problem, plan) else output.retyped(torch.uint8)
