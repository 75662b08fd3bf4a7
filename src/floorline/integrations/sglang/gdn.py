"""Gated DeltaNet's prefill and decode, in place on SGLang's pool of states. Speculative verification stays SGLang's."""

from collections.abc import Callable
from typing import Any

import torch
from sglang.kernels.ops.attention.linear.fused_gdn_gating import fused_gdn_gating
from sglang.srt.layers.attention.linear.kernels.kernel_backend import LinearAttnKernelBase
from torch import Tensor

from floorline import ops
from floorline.integrations.sglang.hooks import around, decline_if, instead_of

BACKEND = "sglang.srt.layers.attention.linear.gdn_backend"
DISPATCHER = f"{BACKEND}.GDNKernelDispatcher"
CHUNK = 64  # the tokens in which `track_chunk_idx` counts
TUNED_HEAD_SIZE = 128


class RawGatesKernel(LinearAttnKernelBase):
    """Has the back end pass raw gates, and a buffer for the states that the prefix cache keeps.

    The hook on the dispatcher's `extend` takes those calls. One that it declines gets here, and goes on to SGLang's
    Triton kernel, which is the one that can fill that buffer.
    """

    defers_prefill_gates = supports_track_state_snapshot = extend_honors_slot_pitch = True

    def __init__(self, triton_kernel: Any) -> None:
        self._stock = triton_kernel

    def decode(self, *args: Any, **kwargs: Any) -> Tensor:
        return self._stock.decode(*args, **kwargs)

    def extend(self, q: Tensor, k: Tensor, v: Tensor, g: Any, beta: Any, **kwargs: Any) -> tuple[Any, ...]:
        if g is None:
            g, beta = fused_gdn_gating(kwargs["A_log"], kwargs["a"], kwargs["b"], kwargs["dt_bias"])
        return self._stock.extend(q, k, v, g, beta, **kwargs)


@around(f"{DISPATCHER}.__init__")
def make_dispatcher(
    stock: Callable[..., None],
    self: Any,
    decode_backend: Any,
    prefill_backend: Any,
    verify_backend: Any,
    *,
    round_beta_to_input_dtype: bool = False,
    ssm_state_dtype: torch.dtype | None = None,
) -> None:
    options = {"round_beta_to_input_dtype": round_beta_to_input_dtype, "ssm_state_dtype": ssm_state_dtype}
    stock(self, decode_backend, prefill_backend, verify_backend, **options)
    if ssm_state_dtype == torch.float32 and not round_beta_to_input_dtype:
        self.extend_kernel = RawGatesKernel(self.tree_verify_kernel)


@around(f"{BACKEND}.use_track_state_snapshot")
def wants_snapshot(stock: Callable[[Any], bool], kernel: Any) -> bool:
    """Without this, SGLang would expect the state after every chunk."""
    return isinstance(kernel, RawGatesKernel) or stock(kernel)


def _require_ours(dispatcher: Any, states: Tensor) -> None:
    decline_if(not isinstance(dispatcher.extend_kernel, RawGatesKernel), "16-bit states, or rounded gates")
    decline_if(states.is_cuda and set(states.shape[2:]) != {TUNED_HEAD_SIZE}, f"a head size but {TUNED_HEAD_SIZE}")


@instead_of(f"{DISPATCHER}.extend", "gdn_prefill")
def extend(
    self: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    beta: Tensor | None,
    *,
    ssm_states: Tensor,
    cache_indices: Tensor,
    query_start_loc: Tensor,
    **kwargs: Any,
) -> tuple[Tensor, None, None]:
    _require_ours(self, ssm_states)
    decline_if(g is not None, "multi-item scoring, or a captured prefill")  # these callers make the gates themselves
    output, saved = kwargs["output"], kwargs["track_state"]
    result, _ = ops.gdn_prefill(
        q[0],
        k[0],
        v[0],
        ssm_states,
        kwargs["A_log"],
        kwargs["a"].flatten(0, -2),
        kwargs["dt_bias"],
        kwargs["b"].flatten(0, -2),
        query_start_loc,
        state_indices=cache_indices,
        inplace=True,
        qk_l2norm=True,
        save_at=None if saved is None else kwargs["track_chunk_idx"] * CHUNK,
        saved_state=saved,
        out=None if output is None else output[0],
    )
    return result[None] if output is None else output, None, None


def _step(states: Tensor, slots: Tensor, qkv: tuple[Tensor, ...], gates: tuple[Tensor, ...], scale: float) -> Tensor:
    """Decode one token a sequence. q, k and v are [1, B, heads, size], as is the result."""
    (q, k, v), (A_log, a, dt_bias, b) = (each.transpose(0, 1) for each in qkv), gates
    a, b = (each.flatten(0, -2)[:, None] for each in (a, b))
    output, _ = ops.gdn_decode(
        q, k, v, states, A_log, a, dt_bias, b, scale, state_indices=slots, inplace=True, qk_l2norm=True
    )
    return output.transpose(0, 1)


@instead_of(f"{DISPATCHER}.packed_decode", "gdn_decode")
def packed_decode(
    self: Any,
    mixed_qkv: Tensor,
    a: Tensor,
    b: Tensor,
    *,
    A_log: Tensor,
    dt_bias: Tensor,
    scale: float,
    ssm_states: Tensor,
    cache_indices: Tensor,
    num_v_heads: int,
    head_v_dim: int,
    **kwargs: Any,
) -> Tensor:
    _require_ours(self, ssm_states)
    decline_if(any(value is not None for value in kwargs.values()), "ReplaySSM")
    values = num_v_heads * head_v_dim
    keys = (mixed_qkv.shape[1] - values) // 2
    q, k, v = mixed_qkv[None].split([keys, keys, values], 2)
    q, k = (each.unflatten(2, (-1, ssm_states.shape[3])) for each in (q, k))
    return _step(ssm_states, cache_indices, (q, k, v.unflatten(2, (-1, head_v_dim))), (A_log, a, dt_bias, b), scale)


@instead_of(f"{DISPATCHER}.decode", "gdn_decode")
def decode(
    self: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    *,
    A_log: Tensor,
    dt_bias: Tensor,
    ssm_states: Tensor,
    cache_indices: Tensor,
    query_start_loc: Tensor,
    **kwargs: Any,
) -> Tensor:
    _require_ours(self, ssm_states)
    decline_if(kwargs or len(query_start_loc) != q.shape[1] + 1, "not one token a sequence")
    return _step(ssm_states, cache_indices, (q, k, v), (A_log, a, dt_bias, b), k.shape[3] ** -0.5)


HOOKS = (make_dispatcher, wants_snapshot, extend, packed_decode, decode)
