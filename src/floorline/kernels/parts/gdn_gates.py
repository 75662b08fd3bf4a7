# mypy: allow-untyped-defs
"""Gated DeltaNet's gates, and its norm of q and k."""

import triton
import triton.language as tl


@triton.jit
def softplus(x):
    """Return max(x, 0) + log1p(exp(-|x|)), to fp32 accuracy at any x.

    log(1 + e) loses the small e that a slow decay consists of. The series for 2 atanh(e / (2 + e)) does not, and with
    its argument at most 1/3 the first term left out is 1.4e-8 of the sum.
    """
    e = tl.exp(-tl.abs(x))
    z = e / (2.0 + e)
    w = z * z
    series = 1.0 + w * (1 / 3 + w * (1 / 5 + w * (1 / 7 + w * (1 / 9 + w * (1 / 11 + w * (1 / 13))))))
    return tl.maximum(x, 0.0) + 2.0 * z * series


@triton.jit
def log_decay(a, A_log, dt_bias):
    """Return g, the natural logarithm of the factor by which a token decays the state."""
    return -tl.exp(A_log.to(tl.float32)) * softplus(a.to(tl.float32) + dt_bias.to(tl.float32))


@triton.jit
def inverse_norm(squares):
    """Return the factor by which `qk_l2norm` multiplies a vector, given the sum of its squares."""
    return tl.rsqrt(squares + 1e-6)
