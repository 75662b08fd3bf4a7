"""The definition, token by token in fp32. All sequences take their n-th step together."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def gdn_prefill(
    *,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    A_log: Tensor,
    a: Tensor,
    dt_bias: Tensor,
    b: Tensor,
    cu_seqlens: Tensor,
    state: Tensor | None = None,
    scale: float | None = None,
    qk_l2norm: bool = False,
    save_at: Tensor | None = None,
    saved_state: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    bounds = cu_seqlens.long().clamp(0, len(q))
    lengths, order = bounds.diff().clamp(min=0).sort(descending=True, stable=True)
    # Step by step, and within a step the sequences that still run, which are the first ones in this order.
    steps = torch.arange(int(lengths[0]) if len(lengths) else 0, device=q.device)[:, None]
    running = steps < lengths
    tokens, counts = (bounds[order] + steps)[running], running.sum(1).tolist()

    group = v.shape[1] // q.shape[1]
    query, key = (x[tokens].float().repeat_interleave(group, dim=1)[:, :, None, :] for x in (q, k))
    if qk_l2norm:
        query, key = (x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6) for x in (query, key))
    decay = torch.exp(-torch.exp(A_log.float()) * F.softplus(a[tokens].float() + dt_bias.float()))[:, :, None, None]
    beta, value = torch.sigmoid(b[tokens].float())[:, :, None], v[tokens].float()
    shape = (len(order), *v.shape[1:], k.shape[2])
    states = torch.zeros(shape, dtype=torch.float32, device=v.device) if state is None else state[order]
    results = torch.empty_like(value)
    saves = [] if save_at is None else torch.where(save_at[order] <= lengths, save_at[order], -1).tolist()

    def save(done: int) -> None:
        if saved_state is not None and (places := [i for i, at in enumerate(saves) if at == done]):
            saved_state[order[places]] = states[places]

    save(0)
    by_step = (x.split(counts) for x in (query, key, value, decay, beta, results))
    for done, (count, q_t, k_t, v_t, decay_t, beta_t, result) in enumerate(zip(counts, *by_step, strict=True), 1):
        S = states[:count].mul_(decay_t)
        S.addcmul_((beta_t * (v_t - (S * k_t).sum(-1)))[..., None], k_t)
        torch.sum(S * q_t, -1, out=result)
        save(done)

    output = torch.zeros(v.shape, dtype=torch.float32, device=v.device)
    output[tokens] = (scale or q.shape[2] ** -0.5) * results
    return output, states[order.argsort()]


def gdn_prefill_pooled(indices: Tensor, inplace: bool, *, state: Tensor, **inputs: Any) -> tuple[Tensor, Tensor]:
    """Return the output, and the whole updated pool if `inplace`, or else the sequences' new states."""
    bounds = inputs["cu_seqlens"].long().clamp(0, len(inputs["q"]))
    valid = (indices >= 0) & (indices < len(state))
    pool = torch.cat([state, state.new_zeros((1, *state.shape[1:]))])
    if inputs.get("save_at") is not None:
        inputs["save_at"] = torch.where(valid, inputs["save_at"], -1)
    output, new_state = gdn_prefill(state=pool[torch.where(valid, indices, len(state)).long()], **inputs)
    for padding in (~valid).nonzero()[:, 0].tolist():
        output[bounds[padding] : bounds[padding + 1]] = new_state[padding] = 0.0
    if not inplace:
        return output, new_state
    changed = valid & (bounds.diff() > 0)
    return output, pool.index_copy_(0, indices[changed].long(), new_state[changed])[:-1]
