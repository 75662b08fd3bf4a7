"""Tensors with a margin on each side: a read outside them finds NaN, and a write outside them shows."""

import math

import torch

MARGIN = 512  # bytes; the allocator's own alignment, so that kernels see addresses like any others
_FILL = 255  # NaN in every float type


class Fences:
    def __init__(self, device: torch.device) -> None:
        self._device, self._buffers = device, dict[str, torch.Tensor]()

    def allocate(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        size = math.prod(shape) * dtype.itemsize
        self._buffers[name] = torch.full((size + 2 * MARGIN,), _FILL, dtype=torch.uint8, device=self._device)
        return self._buffers[name][MARGIN : MARGIN + size].view(dtype).view(shape)

    def breached(self) -> list[str]:
        return [
            name
            for name, buffer in self._buffers.items()
            if int(torch.cat((buffer[:MARGIN], buffer[-MARGIN:])).min()) != _FILL
        ]
