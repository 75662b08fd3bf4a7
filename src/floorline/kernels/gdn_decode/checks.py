"""What Gated DeltaNet's decode and prefill ops share: argument checks, outputs, and the use of a pool of states."""

from typing import Any

import torch

from floorline.kernels.gdn_decode.plan import SharedArgs
from floorline.kernels.runtime.contract import OpContract, OutputSpec, Touched, touched_entries
from floorline.kernels.runtime.op import split_out
from floorline.kernels.runtime.tensor_meta import FLOAT_DTYPES, INDEX_DTYPES, require_number


def name_last_output(op: OpContract[Any]) -> None:
    """Have errors call the op's last output by its name, since callers pass it by that keyword and not in `out`."""
    op.labels = (*op.labels[:-2], op.outputs[-1], op.labels[-1])


def resolve_out(out: Any, state: torch.Tensor | None, inplace: bool) -> tuple[Any, Any]:
    """Return the tensors to write the output and the new state into, with None for one that is to be allocated."""
    output, new_state = (None, None) if out is None else split_out(out, 2)
    if inplace and new_state is not None and new_state is not state:
        raise ValueError("out[1]: with inplace=True the new state goes into `state`")
    return output, state if inplace else new_state


def check_tokens(args: SharedArgs, max_key_size: int) -> None:
    """Check the keys, values and gates against `q`, whose own layout has been checked."""
    *tokens, heads, key_size = args.q.shape
    if heads == 0 or not 0 < key_size <= max_key_size:
        raise ValueError(f"q: needs at least one head of size 1 to {max_key_size}, got {heads} of size {key_size}")
    args.k.require(args.q.shape, [args.q.dtype], packed=2)
    args.v.require([*tokens, "Hv", "V"], [args.q.dtype], packed=2)
    value_heads, size = args.v.shape[-2:]
    if value_heads == 0 or value_heads % heads or size == 0:
        raise ValueError(f"v: needs a multiple of q's {heads} heads, none empty, got {value_heads} of size {size}")
    for parameter in (args.A_log, args.dt_bias):
        parameter.require([value_heads], FLOAT_DTYPES)
    for gate in (args.a, args.b):
        gate.require([*tokens, value_heads], FLOAT_DTYPES)


def check_state_and_scale(args: SharedArgs, sequences: int) -> None:
    if args.state_indices:
        args.state_indices.require([sequences], INDEX_DTYPES, packed=0)
    if args.state:
        rows = "slots" if args.state_indices else sequences
        args.state.require([rows, *args.v.shape[-2:], args.q.shape[-1]], [torch.float32], packed=3)
    elif args.inplace or args.state_indices:
        raise ValueError("state: is None, but inplace=True and state_indices need one")
    if args.scale is not None:
        require_number("scale", args.scale)


def output_specs(args: SharedArgs, sequences: int) -> list[OutputSpec]:
    shape = (sequences, *args.v.shape[-2:], args.k.shape[-1])
    pool = args.state if args.inplace else None
    return [(args.v.shape, args.v.dtype), (shape if pool is None else pool.shape, torch.float32)]


def check_outputs(args: SharedArgs) -> None:
    args.output.require(args.v.shape, FLOAT_DTYPES, packed=2)
    if args.new_state:
        args.new_state.require(args.new_state.shape, FLOAT_DTYPES, packed=3)


def in_place(args: SharedArgs) -> dict[str, str]:
    return {"new_state": "state"} if args.inplace or not args.state_indices else {}


def touched(args: SharedArgs) -> dict[str, Touched]:
    if args.state_indices is None:
        return {}
    pools = ("state", "new_state") if args.inplace else ("state",)
    return touched_entries(args, pools, args.state_indices.shape[0], 1, args.state_indices)
