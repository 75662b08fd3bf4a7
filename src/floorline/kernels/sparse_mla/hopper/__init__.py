"""The Gluon kernels' launches."""

from dataclasses import replace
from typing import Any

from floorline.kernels.runtime.gluon import tma_descriptor
from floorline.kernels.runtime.launch import Launch
from floorline.kernels.sparse_mla.epilogue import launch_params, scale_log2
from floorline.kernels.sparse_mla.hopper.decode import mla_unpack_kernel
from floorline.kernels.sparse_mla.hopper.decode.feeder import PerHead
from floorline.kernels.sparse_mla.hopper.decode.gather import ALIGN
from floorline.kernels.sparse_mla.hopper.decode.storage import configure
from floorline.kernels.sparse_mla.hopper.dequant import kv_descale
from floorline.kernels.sparse_mla.hopper.persistent import mla_expand_kernel, mla_gather_kernel
from floorline.kernels.sparse_mla.hopper.persistent.pipeline import Config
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


def _decode_inputs(args: DecodeArgs) -> tuple[Any, ...]:
    divisors = (number for cache in (args.cache8, args.cache4) for number in page_divisor(max(cache.shape[1], 1)))
    return *decode_arguments(args, ALIGN.value), *divisors, args.q, *args.q.strides[:2]


def _unpack_launch(problem: Problem, plan: Plan, args: DecodeArgs, rows: range) -> Launch:
    params = launch_params(problem, plan, args)
    config = configure(plan.heads, cluster_size(plan), args.cache8.shape[2], args.cache4.shape[2])
    arguments = (
        *(rows.start, *_decode_inputs(args)),
        *(args.output, args.output.strides[0], problem.heads, scale_log2(args)),
        *(getattr(params, name) for name in PerHead._fields),
    )
    options = {"num_warps": 16 * config.scorers, "num_ctas": config.splits, "maxnreg": 128 // config.scorers}
    return Launch(mla_unpack_kernel, (len(rows), head_tiles(problem, plan), 1), (*arguments, config), options)


def _descriptors(args: Args) -> list[Any]:
    """Describe half of a row's Q, and a warp's heads of a tile of O. Both are viewed as [rows, 8, heads, 64]."""
    (rows, heads, _), descriptors = args.q.shape, []
    for meta, box in ((args.q, (4, TILE)), (args.output, (1, 16))):
        strides = (meta.strides[0], TILE, meta.strides[1], 1)
        view = meta.viewed((rows, HEAD_DIM // TILE, heads, TILE), strides)
        descriptors.append(tma_descriptor(view, 1, *box, TILE))
    return descriptors


def _expand_launch(problem: Problem, plan: Plan, args: DecodeArgs, rows: range) -> Launch:
    params, first = launch_params(replace(problem, length=rows.stop), plan, args), args.cache8.shape[2]
    config = Config(True, first, args.cache4.shape[2], kv_descale(first))
    arguments = (*_descriptors(args), *_decode_inputs(args), scale_log2(args), *params, config)
    return Launch(mla_expand_kernel, (params.ctas, head_tiles(problem, plan), 1), arguments, {"num_warps": 8})


def _prefill_launch(problem: Problem, plan: Plan, args: PrefillArgs) -> Launch:
    params, entries = launch_params(problem, plan, args), index_list(args.indices, args.length, args.kv.shape[0])
    inputs = (args.q, *args.q.strides[:2], args.kv, args.kv.strides[0] // 8, *entries, scale_log2(args))
    arguments = (*_descriptors(args), *inputs, *params, Config(packed=False))
    return Launch(mla_gather_kernel, (params.ctas, head_tiles(problem, plan), 1), arguments, {"num_warps": 8})


def launches(problem: Problem, plan: Plan, args: Args) -> list[Launch]:
    if isinstance(args, PrefillArgs):
        return [_prefill_launch(problem, plan, args)] if problem.length else []  # TMA describes no empty tensor
    return [
        (_expand_launch if each.persistent and rows else _unpack_launch)(problem, each, args, rows)
        for each, rows in decode_parts(problem, plan)
    ]
