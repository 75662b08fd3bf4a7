# mypy: allow-untyped-defs
"""One kernel that makes the gates for a peer that takes them ready-made. In torch it would be eight."""

import triton
import triton.language as tl
from torch import Tensor

from floorline.kernels.parts.gdn_gates import log_decay

_BLOCK = 512


@triton.jit(do_not_specialize=["count"])
def _gates(A_log, a, dt_bias, b, decay, beta, count, HEADS: tl.constexpr, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    g = log_decay(tl.load(a + i, i < count), tl.load(A_log + i % HEADS), tl.load(dt_bias + i % HEADS))
    strength = tl.sigmoid(tl.load(b + i, i < count).to(tl.float32))
    tl.store(decay + i, tl.exp(g), i < count)
    tl.store(beta + i, strength, i < count)


def finish_gates(A_log: Tensor, a: Tensor, dt_bias: Tensor, b: Tensor, decay: Tensor, beta: Tensor) -> None:
    """Fill `decay` and `beta`, which like `a` and `b` are contiguous [tokens, heads]."""
    _gates[(triton.cdiv(a.numel(), _BLOCK),)](A_log, a, dt_bias, b, decay, beta, a.numel(), len(A_log), _BLOCK)
