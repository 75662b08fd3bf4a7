"""Arguments that the attention kernels share. A parameter ending in _b, _h or _t is a batch, head or token stride."""

from dataclasses import replace
from typing import Any

import torch

from floorline.kernels.attention.plan import MAX_TOKENS, Args, Plan, Problem, table_words, tiling, workspace_bytes
from floorline.kernels.attention.tile_scheduler import MASKS
from floorline.kernels.parts.softmax import LOG2_E
from floorline.kernels.runtime.tensor_meta import TensorMeta

# For `do_not_specialize`: these change between a server's calls, and must not cause a new compilation.
VARYING = (
    *("tiles_per_head", "whole_tiles", "num_splits", "num_items", "heads", "group", "q_len", "kv_len", "prefix_len"),
    *("num_seqs", "table_words", "valid_b", "lse_b", "lse_h", "lse_t", "window"),
)


def as_bhtd(meta: TensorMeta) -> TensorMeta:
    """View as [batch, heads, tokens, head_dim]. An axis of size 1 gets a stride that TMA accepts."""
    shape, strides = (1, *meta.shape)[-4:], (0, *meta.strides)[-4:]
    batch, tokens, heads, head_dim = shape
    b, t, h, _ = (stride if size > 1 else 16 for size, stride in zip(shape, strides, strict=True))
    return replace(meta, shape=(batch, heads, tokens, head_dim), strides=(b, h, t, 1))


def with_strides(meta: TensorMeta | None) -> tuple[Any, ...]:
    return (meta, *as_bhtd(meta).strides[:-1]) if meta else (None,) * 4


def lse_arguments(args: Args) -> tuple[Any, ...]:
    """Return the lse, its batch, head and token strides, and what a logarithm in base 2 is multiplied by."""
    *_, lse_b, outer, inner = (0, *args.lse.strides) if args.lse else (0, 0, 0)  # a packed lse has no batch axis
    lse_h, lse_t = (inner, outer) if args.lse_by_token else (outer, inner)
    return args.lse, lse_b, lse_h, lse_t, 1.0 if args.lse_base2 else 1 / LOG2_E.value


def key_valid_arguments(args: Args) -> tuple[Any, ...]:
    return args.key_valid, args.key_valid.strides[0] if args.key_valid else 0


def _scale(problem: Problem, args: Args) -> float:
    return problem.head_size**-0.5 if args.scale is None else float(args.scale)


def scale_log2(problem: Problem, args: Args) -> float:
    """Return what brings a score into base 2. Under a soft cap, that score is the result of the tanh."""
    return (args.softcap or _scale(problem, args)) * LOG2_E.value


def option_arguments(problem: Problem, args: Args) -> tuple[Any, ...]:
    """Return the sink, the window, and None or the factor inside the soft cap's tanh."""
    return args.sink, problem.window or 2 * MAX_TOKENS, _scale(problem, args) / args.softcap if args.softcap else None


def workspace_argument(problem: Problem, plan: Plan, args: Args) -> TensorMeta:
    """Return the workspace. A call with none passes its output as an unused stand-in, so one binary serves both."""
    return args.workspace if workspace_bytes(problem, plan) else replace(args.output, dtype=torch.uint8)


def common_arguments(problem: Problem, plan: Plan, args: Args) -> tuple[Any, ...]:
    """Return the arguments from `output` to `MASK`, which the portable and the streaming kernel both take."""
    work, workspace = tiling(problem, plan), workspace_argument(problem, plan, args)
    group, prefix_len = problem.heads // args.k.shape[-2], args.k_prefix.shape[1] if args.k_prefix else 0
    return (
        *(*with_strides(args.output), *lse_arguments(args), workspace, table_words(problem, plan)),
        *(args.cu_seqlens, args.cu_seqlens_k or args.cu_seqlens, *key_valid_arguments(args)),
        *(work.tiles_per_head, work.whole_tiles, work.num_splits, work.num_items, problem.heads, group),
        *(problem.length, problem.keys, prefix_len, problem.batch, scale_log2(problem, args), MASKS[problem.mask]),
    )
