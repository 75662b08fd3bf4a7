"""The rule in plain torch, some rows at a time."""

import torch
from torch import Tensor


def _rows_at_once(x: Tensor) -> int:
    """On a CPU, as many as stay in its cache between the steps."""
    return max(1, (2**18 if x.is_cpu else 2**26) // max(1, x.shape[1]))


def find_scales(x: Tensor) -> Tensor:
    largest = x.new_zeros(x.shape[1], dtype=torch.float32)
    for part in x.split(_rows_at_once(x)) if len(x) else ():
        largest = torch.maximum(largest, part.abs().nan_to_num_(0.0, 0.0).amax(0))
    # By a tensor: on a GPU, torch divides by a Python number with its reciprocal.
    return torch.where(largest < 1e-8, 1.0, largest) / torch.full_like(largest, 127)


def quantize_kv(*, x: Tensor, scale: Tensor) -> Tensor:
    q, step = x.new_empty(x.shape, dtype=torch.int8), _rows_at_once(x)
    for part, codes in zip(x.split(step), q.split(step), strict=True):
        codes.copy_((part.float() / scale.float()).round_().clamp_(-128, 127).nan_to_num_(0.0))
    return q


def dequantize_kv(*, q: Tensor, scale: Tensor) -> Tensor:
    return q.float().mul_(scale.float())
