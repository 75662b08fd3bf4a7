"""The rotation and the cache write in plain torch."""

from typing import Any

import torch
from torch import Tensor

from floorline.kernels.rope.plan import Args


def rotate(x: Tensor, weight: Tensor | None, args: Any) -> Tensor:
    """Normalise and rotate [B, T, heads, D] in fp32, by the angles and the options of `args`."""
    x, cos, sin = x.float(), args.cos[:, :, None].float(), args.sin[:, :, None].float()
    if weight is not None:
        x = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + args.eps) * (weight.float() + args.weight_offset)
    pairs = cos.shape[-1]
    first, second, rest = x.split([pairs, pairs, x.shape[-1] - 2 * pairs], -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1)


def rope(args: Args[Tensor]) -> None:
    args.output.copy_(rotate(args.q, args.q_weight, args))
    (batch, tokens), device = args.q.shape[:2], args.q.device
    slots = torch.arange(tokens, device=device).expand(batch, tokens)
    if args.seq_lens is not None:
        slots = slots + args.seq_lens[:, None] - tokens
    inside = (slots >= 0) & (slots < args.k_cache.shape[1])
    where = inside.nonzero()[:, 0], slots[inside]
    args.k_cache[where] = rotate(args.k, args.k_weight, args)[inside].to(args.k.dtype)
    if args.v is not None and args.v_cache is not None:
        args.v_cache[where] = args.v[inside]
