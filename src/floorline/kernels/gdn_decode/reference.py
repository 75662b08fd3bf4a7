"""The definition, in fp32. Products are written out as sums, so that TF32 settings cannot touch them."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def gdn_decode(
    *,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    A_log: Tensor,
    a: Tensor,
    dt_bias: Tensor,
    b: Tensor,
    state: Tensor | None = None,
    scale: float | None = None,
    qk_l2norm: bool = False,
    step_states: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    group = v.shape[2] // q.shape[2]
    query, key = (x.float().repeat_interleave(group, dim=2)[:, :, :, None, :] for x in (q, k))
    if qk_l2norm:
        query, key = (x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6) for x in (query, key))
    decay = torch.exp(-torch.exp(A_log.float()) * F.softplus(a.float() + dt_bias.float()))
    beta = torch.sigmoid(b.float())
    if state is None:
        state = torch.zeros((v.shape[0], *v.shape[2:], k.shape[3]), dtype=torch.float32, device=v.device)
    outputs = []
    for t in range(v.shape[1]):
        decayed = decay[:, t, :, None, None] * state
        update = beta[:, t, :, None] * (v[:, t].float() - (decayed * key[:, t]).sum(-1))
        state = decayed + update[..., None] * key[:, t]
        outputs.append((state * query[:, t]).sum(-1))
        if step_states is not None:
            step_states[:, t] = state
    return (scale or q.shape[3] ** -0.5) * torch.stack(outputs, dim=1), state


def gdn_decode_pooled(
    indices: Tensor, inplace: bool, *, state: Tensor, step_states: Tensor | None = None, **inputs: Any
) -> tuple[Tensor, Tensor]:
    """Return the output, and the whole updated pool if `inplace`, or else the sequences' new states."""
    valid = (indices >= 0) & (indices < len(state))
    # Padding rows share one spare slot, which keeps the shapes free of the indices' values.
    pool = torch.cat([state, state.new_zeros((1, *state.shape[1:]))])
    slots = torch.where(valid, indices, len(state)).long()
    steps = None if step_states is None else step_states.new_empty((len(slots), *step_states.shape[1:]))
    results = gdn_decode(state=pool[slots], step_states=steps, **inputs)
    output, new_state = (torch.where(valid[:, None, None, None], result, 0.0) for result in results)
    if step_states is not None and steps is not None:
        step_states[slots[valid]] = steps[valid]
    return output, pool.index_copy_(0, slots, new_state)[:-1] if inplace else new_state


def gdn_mtp(*, state: Tensor, state_indices: Tensor, **inputs: Any) -> tuple[Tensor, Tensor]:
    """Verify drafted tokens: `step_states` is written, and the pool stays as it is until some are accepted."""
    return gdn_decode_pooled(state_indices, False, state=state, **inputs)[0], state
