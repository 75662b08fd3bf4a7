"""The norm and the rotation in plain torch."""

import torch
from torch import Tensor

from floorline.kernels.row_rope.plan import Args


def row_rope(args: Args[Tensor]) -> None:
    for source, weight, target in ((args.q, args.q_weight, args.q_out), (args.k, args.k_weight, args.k_out)):
        if source is None or weight is None or target is None:
            continue
        x = torch.nn.functional.rms_norm(source.flatten(2).float(), weight.shape, weight.float(), args.eps)
        x = x.view(source.shape)
        if args.interleaved:
            target.copy_(x * args.cos + torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(3) * args.sin)
        else:
            first, second = x.chunk(2, -1)
            target.copy_(torch.cat([first * args.cos - second * args.sin, second * args.cos + first * args.sin], -1))
