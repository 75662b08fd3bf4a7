"""The gate in plain torch."""

import torch
from torch import Tensor

from floorline.kernels.gating.plan import Args


def gated(args: Args[Tensor]) -> None:
    x, gate = args.x.float(), args.gate.float()
    if args.weight is not None:
        x = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + args.eps) * args.weight.float()
    args.output.copy_(x * gate.sigmoid() * (gate if args.activation == "silu" else 1))
