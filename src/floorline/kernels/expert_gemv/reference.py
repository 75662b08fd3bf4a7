"""The experts' products in plain torch."""

import torch
from torch import Tensor

from floorline.kernels.expert_gemv.plan import Args


def expert_gemv(args: Args[Tensor]) -> None:
    ids = args.ids.clamp(0, len(args.weight) - 1)
    result = (args.x.float()[:, :, None] @ args.weight[ids].float())[:, :, 0] + args.bias[ids].float()
    if args.alpha is not None:
        gate, up = result[..., ::2].clamp(max=args.limit), result[..., 1::2].clamp(-args.limit, args.limit)
        result = gate * torch.sigmoid(args.alpha * gate) * (up + 1)
    args.output.copy_(result)
