"""`store_mla_kv`: its contract, checks and registration. The cache is the op's output."""

import math

import torch
from torch import Tensor

from floorline.kernels.formats.mla import CHANNELS, CODE_BYTES, require_layout
from floorline.kernels.mla_cache import plan, reference
from floorline.kernels.runtime.contract import touched_entries
from floorline.kernels.runtime.op import Op
from floorline.kernels.runtime.tensor_meta import FLOAT_DTYPES, INDEX_DTYPES

MAX_TOKENS = 2**31 - 1  # of a call; a grid ends there


def store_mla_kv(kv: Tensor, cache: Tensor, slots: Tensor, *, layout: str = "interleaved") -> None:
    """Quantise new tokens and write them into a DeepSeek cache, with the same bits as `pack_mla_kv`.

    Args:
        kv: [T, 512], bf16, fp16 or fp32.
        cache: uint8 [pages, P, 528] for FP8, [pages, P, 288] for FP4, or [pages, P, 584] for V4's format. A page is
            contiguous, and pages may have any stride. No byte outside the tokens' slots changes.
        slots: [T] int32 or int64, each `page * P + slot`. A token whose slot is outside the cache, such as -1, is
            skipped. A slot that is given twice may get bytes of both tokens.
        layout: of the pages, "interleaved" or "split". V4's format needs "split".
    """
    if not isinstance(cache, Tensor):
        raise TypeError(f"cache: must be a dense torch.Tensor, got {type(cache).__name__}")
    _OP([kv, slots, cache, None], (layout,))


def _check(args: plan.Args) -> None:
    args.kv.require(["T", CHANNELS], FLOAT_DTYPES)
    if args.kv.shape[0] > MAX_TOKENS:
        raise ValueError(f"kv: a call takes at most {MAX_TOKENS} tokens, got {args.kv.shape[0]}")
    args.slots.require(args.kv.shape[:1], INDEX_DTYPES)
    token_bytes = args.cache.shape[-1] if args.cache.shape else 0
    args.cache.require(["pages", "P", "528, 288 or 584"], [torch.uint8], packed=2)
    if token_bytes not in CODE_BYTES:
        raise ValueError(f"cache: shape must be [pages, P, 528, 288 or 584], got {list(args.cache.shape)}")
    require_layout(args.layout, token_bytes)


_OP = Op(
    name="store_mla_kv",
    arguments=plan.Args,
    outputs=("cache",),
    check=_check,
    output_specs=lambda args: [(args.cache.shape, torch.uint8)],
    problem=lambda args: plan.Problem(args.kv.shape[0]),
    planner=plan,
    reference=lambda args: reference.store(args.kv, args.cache, args.slots, args.layout),
    touched=lambda args: touched_entries(args, ["cache"], math.prod(args.slots.shape), 2, args.slots),
)
_OP.labels = _OP.names  # the caller knows its output as `cache`, not as `out`
