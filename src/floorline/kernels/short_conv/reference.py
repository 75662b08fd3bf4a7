"""The convolution in plain torch."""

import torch
from torch import Tensor
from torch.nn.functional import silu

from floorline.kernels.short_conv.plan import Args


def short_conv(args: Args[Tensor]) -> None:
    taps, inputs = args.weight.shape[1], torch.cat([args.state.mT, args.x], 1)
    windows = inputs.float().unfold(1, taps, 1)[:, 1:]
    args.output.copy_(silu((windows * args.weight.float()).sum(-1)))
    args.state.copy_(inputs[:, -taps:].mT)
