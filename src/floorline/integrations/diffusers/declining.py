"""The reasons to leave a call to the stock code that every route shares."""

from collections.abc import Iterable

import torch
from torch import Tensor


def unfit(inputs: Iterable[Tensor], weights: Iterable[Tensor] = ()) -> str | None:
    """Return why no op takes these inputs, or what is computed from them and these weights, or None."""
    inputs = list(inputs)
    if torch.is_grad_enabled() and any(each.requires_grad for each in (*inputs, *weights)):
        return "gradients"
    if inputs[0].dtype not in (torch.bfloat16, torch.float16):
        return str(inputs[0].dtype).removeprefix("torch.")
    if any(each.dtype != inputs[0].dtype for each in inputs):
        return "mixed dtypes"
    if inputs[0].device.type not in ("cuda", "cpu"):
        return f"a device of type {inputs[0].device.type}"
    return None


def untuned(device: torch.device, head_size: int) -> str | None:
    """Return why `attention` would be slower than the stock code, or None. On a CPU it runs its reference."""
    if device.type == "cuda" and torch.cuda.get_device_capability(device) != (9, 0):
        return "a GPU other than Hopper"
    if head_size > 256 or (device.type == "cuda" and (head_size % 8 or head_size < 32)):
        return "a head size with no tuned kernel"
    return None
