"""`gdn_decode`: its contract and argument checks."""

from typing import cast

import torch
from torch import Tensor

from floorline.kernels.gdn_decode import checks, plan, reference
from floorline.kernels.runtime.contract import OutputSpec, Touched, touched_entries
from floorline.kernels.runtime.op import Op
from floorline.kernels.runtime.tensor_meta import FLOAT_DTYPES


def gdn_decode(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    state: Tensor | None,
    A_log: Tensor,
    a: Tensor,
    dt_bias: Tensor,
    b: Tensor,
    scale: float | None = None,
    *,
    state_indices: Tensor | None = None,
    inplace: bool = False,
    qk_l2norm: bool = False,
    step_states: Tensor | None = None,
    update_state: bool = True,
    out: Tensor | tuple[Tensor | None, Tensor | None] | None = None,
) -> tuple[Tensor, Tensor]:
    """Gated DeltaNet's step for T new tokens of each of B sequences, T from 1 to 8. Returns `(output, new_state)`.

    For each token in turn and value head h, with q and k from head h // (Hv / H) and S the head's state, in fp32:

        S = exp(-exp(A_log[h]) * softplus(a + dt_bias[h])) * S
        S = S + outer(sigmoid(b) * (v - S @ k), k)
        output = scale * (S @ q)

    Args:
        q, k: [B, T, H, K], bf16, fp16 or fp32; K is at most 1024.
        v: [B, T, Hv, V], of q's dtype; Hv is a multiple of H. `output` has its shape and dtype.
        state: [B, Hv, V, K] fp32, or None for zeros. With `state_indices`, a pool [slots, Hv, V, K].
        A_log, dt_bias: [Hv], any of the three dtypes.
        a, b: [B, T, Hv], any of the three dtypes.
        scale: None or 0 means K^-0.5.
        state_indices: [B] int32 or int64, each sequence's slot in the pool. An index outside the pool, such as -1,
            marks padding: that row's results are zeros and no slot is read or written.
        inplace: write the new state over the old one and return `state` itself. Slots must then be distinct.
            Otherwise `new_state` is [B, Hv, V, K] and no input changes.
        qk_l2norm: first make each head of q and k `x * rsqrt(sum(x^2) + 1e-6)`, in fp32.
        step_states: [B, T, Hv, V, K] fp32, to receive the state after each token. With `state_indices` it is
            [slots, T, Hv, V, K], of which only the sequences' slots, which must be distinct, are written.
        update_state: if False, as when drafted tokens are verified, the last state is not stored: `state` itself is
            returned, unchanged.
        out: `output`, or `(output, new_state)`, to write into.

    The dimensions B, T and slots may have any stride, so views of a packed projection or of a padded pool are read in
    place. The others must be contiguous.
    """
    output, new_state = checks.resolve_out(out, state, inplace)
    if not update_state and (state is None or new_state is not None):
        raise ValueError("update_state: False returns `state` unchanged, so it needs one, and no inplace or out[1]")
    tensors = [q, k, v, state, A_log, a, dt_bias, b, state_indices, output, new_state, step_states, None]
    output, new_state, _, _ = _OP(tensors, (scale, bool(inplace), bool(qk_l2norm), bool(update_state)))[-4:]
    return output, new_state if update_state else cast(Tensor, state)


def _check(args: plan.Args) -> None:
    args.q.require(["B", "T", "H", "K"], FLOAT_DTYPES, packed=2)
    if not 1 <= args.q.shape[1] <= plan.MAX_TOKENS:
        raise ValueError(f"q: a sequence needs 1 to {plan.MAX_TOKENS} tokens, got {args.q.shape[1]}; use gdn_prefill")
    checks.check_tokens(args, plan.MAX_KEY_SIZE)
    checks.check_state_and_scale(args, args.q.shape[0])


def _output_specs(args: plan.Args) -> list[OutputSpec]:
    output, new_state = checks.output_specs(args, args.v.shape[0])
    rows = (args.v if args.state is None else args.state).shape[0]
    steps = (rows, *args.v.shape[1:], args.k.shape[-1]), torch.float32
    return [output, new_state if args.update_state else None, None if args.step_states is None else steps]


def _touched(args: plan.Args) -> dict[str, Touched]:
    if args.state_indices is None or args.step_states is None:
        return checks.touched(args)
    indices = args.state_indices
    return checks.touched(args) | touched_entries(args, ("step_states",), indices.shape[0], 1, indices)


def _problem(args: plan.Args) -> plan.Problem:
    checks.check_outputs(args)
    if args.step_states:
        args.step_states.require(args.step_states.shape, [torch.float32], packed=3)
    batch, _, value_heads, value_size = args.v.shape
    return plan.Problem(batch, value_heads, value_size, args.k.shape[3])


def _reference(args: plan.Args[Tensor]) -> None:
    names = ("q", "k", "v", "state", "A_log", "a", "dt_bias", "b", "scale", "qk_l2norm", "step_states")
    inputs = {name: getattr(args, name) for name in names}
    if args.state_indices is None:
        output, new_state = reference.gdn_decode(**inputs)
    else:
        output, new_state = reference.gdn_decode_pooled(args.state_indices, args.inplace, **inputs)
    args.output.copy_(output)
    if args.update_state:
        args.new_state.copy_(new_state)


_OP = Op(
    name="gdn_decode",
    arguments=plan.Args,
    outputs=("output", "new_state", "step_states"),
    in_place=checks.in_place,
    touched=_touched,
    check=_check,
    output_specs=_output_specs,
    problem=_problem,
    planner=plan,
    reference=_reference,
)
checks.name_last_output(_OP)
