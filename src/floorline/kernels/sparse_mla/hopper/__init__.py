"""The Gluon kernels' launches."""

from floorline.kernels.runtime.gluon import tma_descriptor
from floorline.kernels.runtime.launch import Launch
from floorline.kernels.sparse_mla.epilogue import launch_params, scale_log2
from floorline.kernels.sparse_mla.hopper.decode import mla_unpack_kernel
from floorline.kernels.sparse_mla.hopper.decode.feeder import PerHead
from floorline.kernels.sparse_mla.hopper.decode.gather import ALIGN
from floorline.kernels.sparse_mla.hopper.decode.storage import configure
from floorline.kernels.sparse_mla.hopper.prefill import mla_gather_kernel
from floorline.kernels.sparse_mla.indices import decode_arguments, index_list
from floorline.kernels.sparse_mla.plan import (
    HEAD_DIM,
    TILE,
    Args,
    DecodeArgs,
    Plan,
    PrefillArgs,
    Problem,
    cluster_size,
    decode_parts,
    head_tiles,
    page_divisor,
)


def _decode_launch(problem: Problem, plan: Plan, args: DecodeArgs, rows: range) -> Launch:
    caches, params = (args.cache8, args.cache4), launch_params(problem, plan, args)
    config = configure(plan.heads, cluster_size(plan), args.cache8.shape[2], args.cache4.shape[2])
    arguments = (
        *(rows.start, *decode_arguments(args, ALIGN.value)),
        *(number for cache in caches for number in page_divisor(max(cache.shape[1], 1))),
        *(args.q, *args.q.strides[:2], args.output, args.output.strides[0], problem.heads, scale_log2(args)),
        *(getattr(params, name) for name in PerHead._fields),
    )
    options = {"num_warps": 16 * config.scorers, "num_ctas": config.splits, "maxnreg": 128 // config.scorers}
    return Launch(mla_unpack_kernel, (len(rows), head_tiles(problem, plan), 1), (*arguments, config), options)


def _prefill_launch(problem: Problem, plan: Plan, args: PrefillArgs) -> Launch:
    params, entries = launch_params(problem, plan, args), index_list(args.indices, args.length, args.kv.shape[0])
    q_desc, o_desc = (tma_descriptor(meta, 1, TILE, HEAD_DIM // 2) for meta in (args.q, args.output))
    descriptors = (q_desc, o_desc, tma_descriptor(args.output, 1, TILE, TILE))
    inputs = (args.q, *args.q.strides[:2], args.kv, args.kv.strides[0] // 8, *entries, scale_log2(args))
    grid = (params.ctas, head_tiles(problem, plan), 1)
    return Launch(mla_gather_kernel, grid, (*descriptors, *inputs, *params), {"num_warps": 4})


def launches(problem: Problem, plan: Plan, args: Args) -> list[Launch]:
    if isinstance(args, PrefillArgs):
        return [_prefill_launch(problem, plan, args)] if problem.length else []  # TMA describes no empty tensor
    return [_decode_launch(problem, each, args, rows) for each, rows in decode_parts(problem, plan)]
