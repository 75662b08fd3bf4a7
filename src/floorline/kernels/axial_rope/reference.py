"""The norm and the rotation in plain torch."""

import torch
from torch import Tensor

from floorline.kernels.axial_rope.plan import Args


def axial_rope(args: Args[Tensor]) -> None:
    x = args.x.float()
    if args.weight is not None:
        x = torch.nn.functional.rms_norm(x, args.weight.shape, args.weight.float(), args.eps)
    x = x * args.scale
    grid = torch.meshgrid(*(torch.arange(length, device=x.device) for length in x.shape[1:4]), indexing="ij")
    by_axis = args.turns.tensor_split([args.y_start, args.x_start], 1)
    turns = torch.cat([part[positions] for part, positions in zip(by_axis, grid, strict=True)], -1)[..., None, :]
    even, odd, cos, sin = x[..., ::2], x[..., 1::2], turns[..., ::2], turns[..., 1::2]
    args.output.copy_(torch.stack([even * cos - odd * sin, even * sin + odd * cos], -1).flatten(-2))
