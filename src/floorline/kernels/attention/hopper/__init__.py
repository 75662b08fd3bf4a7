"""Attention's Gluon kernels for SM90, and their launches. Start with streaming.py, which is the general one."""

from typing import Any

from floorline.kernels.attention import arguments, portable
from floorline.kernels.attention.arguments import as_bhtd, lse_arguments, scale_log2
from floorline.kernels.attention.hopper.launch import Call, streaming_launches
from floorline.kernels.attention.hopper.resident import attention_resident_kernel
from floorline.kernels.attention.hopper.split_kv import attention_split_kernel
from floorline.kernels.attention.plan import Args, Plan, Problem, tiling
from floorline.kernels.runtime.gluon import tma_descriptor
from floorline.kernels.runtime.launch import Launch
from floorline.kernels.runtime.tensor_meta import TensorMeta


def _descriptor(meta: TensorMeta, tokens: int) -> Any:
    return tma_descriptor(as_bhtd(meta), 1, 1, tokens, meta.shape[-1])


def _short_launch(problem: Problem, plan: Plan, args: Args) -> Launch:
    """Return the launch for a few keys, or for a few queries."""
    work = tiling(problem, plan)
    Q, OUT = (_descriptor(meta, plan.rows) for meta in (args.q, args.output))
    K, V = (_descriptor(meta, plan.keys) for meta in (args.k, args.v))
    all_heads = problem.batch * problem.heads
    scalars = (problem.heads, problem.group, problem.length, problem.keys, scale_log2(problem, args), plan.stages)
    if plan.kernel == "split":
        return Launch(attention_split_kernel, (work.tiles, work.num_splits, 1), (Q, K, V, args.workspace, *scalars), {})
    grid = (all_heads, min(max(1, plan.programs // all_heads), work.tiles_per_head), 1)
    return Launch(attention_resident_kernel, grid, (Q, K, V, OUT, *lse_arguments(args), *scalars), {})


def launches(problem: Problem, plan: Plan, args: Args) -> list[Launch]:
    if plan.kernel != "streaming":
        return portable.launches(problem, plan, args, _short_launch)
    sink, window, cap_scale = arguments.option_arguments(problem, args)
    prefix = (args.k_prefix, args.v_prefix) if args.k_prefix and args.k_prefix.shape[1] else (None, None)
    call = Call(
        *(args.q, args.k, args.v, args.output, lse_arguments(args), args.workspace),
        *(scale_log2(problem, args), sink, window, cap_scale, args.cu_seqlens, problem.keys),
        cu_seqlens_k=args.cu_seqlens_k or args.cu_seqlens,
        key_valid=args.key_valid,
        image_ids=args.image_ids,
        k_prefix=prefix[0],
        v_prefix=prefix[1],
    )
    return streaming_launches(problem, plan, call)
