"""`gdn_prefill`: its contract, argument checks and self-test."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from floorline.kernels.gdn_decode import checks
from floorline.kernels.gdn_prefill import plan, reference
from floorline.kernels.runtime.contract import OutputSpec
from floorline.kernels.runtime.op import Op
from floorline.kernels.runtime.tensor_meta import HALF_DTYPES, INDEX_DTYPES

MAX_SELFTEST_HEADS = 32


def gdn_prefill(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    state: Tensor | None,
    A_log: Tensor,
    a: Tensor,
    dt_bias: Tensor,
    b: Tensor,
    cu_seqlens: Tensor,
    scale: float | None = None,
    *,
    state_indices: Tensor | None = None,
    inplace: bool = False,
    qk_l2norm: bool = False,
    save_at: Tensor | None = None,
    saved_state: Tensor | None = None,
    out: Tensor | tuple[Tensor | None, Tensor | None] | None = None,
    workspace: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`gdn_decode`'s step for every token of N packed sequences, T tokens in all. Returns `(output, new_state)`.

    `new_state` holds each sequence's last state, from which either op can go on. The state is carried in fp32, and
    has its range with either dtype. The products' operands keep at least as many bits as q has.

    Args:
        q, k: [T, H, K], bf16 or fp16; K is at most 256. Tokens near one whose sigmoid(b) |k|^2 exceeds 1.5 are taken
            one by one in fp32, which is far slower; normalised keys never are. Beyond 2 the recurrence itself diverges.
        v: [T, Hv, V], of q's dtype; Hv is a multiple of H. `output` has its shape and dtype.
        state: [N, Hv, V, K] fp32, or None for zeros. With `state_indices`, a pool [slots, Hv, V, K].
        A_log, dt_bias: [Hv], bf16, fp16 or fp32.
        a, b: [T, Hv], any of those three.
        cu_seqlens: [N + 1] int32 or int64, never falling: sequence i has the tokens from `cu_seqlens[i]` up to
            `cu_seqlens[i + 1]`. Entries are clamped to 0..T. Tokens outside every sequence affect nothing, and their
            rows of `output` are zeros. An empty sequence keeps its state.
        scale: None or 0 means K^-0.5.
        state_indices: [N] int32 or int64, each sequence's slot in the pool. An index outside the pool, such as -1,
            marks padding: that sequence's results are zeros and no slot is read or written.
        inplace: write the new states over the old ones and return `state` itself. An empty sequence leaves its slot
            untouched, and the others' slots must be distinct. Otherwise no input changes.
        qk_l2norm: first make each head of q and k `x * rsqrt(sum(x^2) + 1e-6)`, in fp32.
        save_at, saved_state: [N] int32 or int64, and [N, Hv, V, K] fp32. Row i receives the state after the first
            `save_at[i]` tokens of sequence i, as a prefix cache wants. For a count outside 0 to the sequence's length,
            such as -1, and for padding, the row is left as it is.
        out: `output`, or `(output, new_state)`, to write into.
        workspace: uint8 scratch memory, in place of allocating it. Long sequences use at most 33 MiB.

    The first dimension may have any stride, so views of a packed projection or of a padded pool are read in place.
    The others must be contiguous.
    """
    output, new_state = checks.resolve_out(out, state, inplace)
    inputs = (q, k, v, state, A_log, a, dt_bias, b, cu_seqlens, state_indices, save_at)
    tensors = [*inputs, output, new_state, saved_state, workspace]
    output, new_state, _, _ = _OP(tensors, (scale, bool(inplace), bool(qk_l2norm)))[-4:]
    return output, new_state


def _check(args: plan.Args) -> None:
    args.q.require(["T", "H", "K"], HALF_DTYPES, packed=2)
    checks.check_tokens(args, plan.MAX_KEY_SIZE)
    tokens, value_heads, value_size = args.v.shape
    args.cu_seqlens.require(["N + 1"], INDEX_DTYPES)
    if (sequences := args.cu_seqlens.shape[0] - 1) < 0:
        raise ValueError("cu_seqlens: needs one entry more than there are sequences, got none")
    if tokens > plan.MAX_TOKENS:
        raise ValueError(f"q: a call may have at most {plan.MAX_TOKENS} tokens, got {tokens}")
    if sequences * value_size * value_heads > plan.MAX_PROGRAMS:
        raise ValueError(f"v: N Hv V may be at most {plan.MAX_PROGRAMS}")
    checks.check_state_and_scale(args, sequences)
    if (args.save_at is None) != (args.saved_state is None):
        raise ValueError("save_at: goes with saved_state, but only one of them was given")
    if args.save_at:
        args.save_at.require([sequences], INDEX_DTYPES)


def _output_specs(args: plan.Args) -> list[OutputSpec]:
    sequences = args.cu_seqlens.shape[0] - 1
    saved = (sequences, *args.v.shape[-2:], args.k.shape[-1]), torch.float32
    return [*checks.output_specs(args, sequences), None if args.saved_state is None else saved]


def _problem(args: plan.Args) -> plan.Problem:
    checks.check_outputs(args)
    if args.saved_state:
        args.saved_state.require(args.saved_state.shape, [torch.float32], packed=3)
    vectorised = filter(None, (args.q, args.k, args.v, args.state, args.output, args.new_state, args.saved_state))
    aligned = not any(meta.misalignment or meta.strides[0] % 16 for meta in vectorised)
    aligned &= all(meta.strides[0] < 2**29 for meta in (args.q, args.k, args.v, args.a, args.b, args.output))
    tokens, value_heads, value_size = args.v.shape
    sequences, fp16 = args.cu_seqlens.shape[0] - 1, args.q.dtype == torch.float16
    return plan.Problem(tokens, sequences, value_heads, value_size, args.k.shape[2], aligned, fp16)


def _selftest_form(args: plan.Args) -> tuple[Any, ...]:
    """Return the heads and dtypes that the hopper kernels are compiled for. Of very many heads, two stand in."""
    heads = (args.q.shape[1], args.v.shape[1]) if args.v.shape[1] <= MAX_SELFTEST_HEADS else (2, 2)
    return *heads, *(meta.dtype for meta in (args.q, args.a, args.b, args.A_log, args.dt_bias, args.cu_seqlens))


def _selftest(device: torch.device, heads: int, value_heads: int, *dtypes: Any) -> Callable[[], tuple[Tensor, ...]]:
    """Build a ragged call, with an empty sequence and one that can be cut. The tolerance is for whole heads."""
    draw = functools.partial(torch.randn, generator=torch.Generator(device).manual_seed(0), device=device)
    q, k, v = (F.normalize(draw((1200, n, 128)), dim=-1).to(dtypes[0]) for n in (heads, heads, value_heads))
    state = 0.01 * draw((3, value_heads, 128, 128))
    rate = torch.tensor([-5.0, -2.0] * value_heads, device=device)[:value_heads]
    others = (*draw((2, 1200, value_heads)), rate, rate, torch.tensor([0, 70, 70, 1200], device=device))
    a, b, A_log, dt_bias, bounds = (each.to(dtype) for each, dtype in zip(others, dtypes[1:], strict=True))

    def call() -> tuple[Tensor, ...]:
        output, new_state = gdn_prefill(q, k, v, state, A_log, a, dt_bias, b, bounds)
        return output.transpose(0, 1).flatten(1), new_state.flatten(2)

    return call


def _reference(args: plan.Args[Tensor]) -> None:
    names = ("q", "k", "v", "state", "A_log", "a", "dt_bias", "b", "cu_seqlens", "scale", "qk_l2norm")
    inputs = {name: getattr(args, name) for name in (*names, "save_at", "saved_state")}
    indices = args.state_indices
    if indices is None and args.inplace:
        indices = torch.arange(len(args.new_state), device=args.q.device)
    if indices is None:
        output, new_state = reference.gdn_prefill(**inputs)
    else:
        output, new_state = reference.gdn_prefill_pooled(indices, args.inplace, **inputs)
    args.output.copy_(output)
    args.new_state.copy_(new_state)


_OP = Op(
    name="gdn_prefill",
    arguments=plan.Args,
    outputs=("output", "new_state", "saved_state"),
    in_place=checks.in_place,
    touched=checks.touched,
    check=_check,
    output_specs=_output_specs,
    problem=_problem,
    planner=plan,
    reference=_reference,
    selftest=_selftest,
    selftest_form=_selftest_form,
)
checks.name_last_output(_OP)
