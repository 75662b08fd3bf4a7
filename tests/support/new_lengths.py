"""Call ops at many lengths, and compare what a formula launches with what planning does. It prints JSON.

A process of its own, in which CPU tensors take a GPU's path to a driver that compiles nothing and only keeps notes.
"""

import collections
import json
import random
import sys
from functools import cache, partial

import pytest
import torch

from floorline import ops, step_ops
from floorline.hardware.device import H100
from floorline.kernels import registry
from floorline.kernels.case_types import case_of, meta_inputs
from floorline.kernels.runtime import cached_launch, call_code, compat, compile_only, op
from floorline.kernels.runtime.launch import Launch
from floorline.kernels.runtime.overrides import override
from floorline.kernels.runtime.planned_call import record_calls

MAX_BYTES = 2**31  # of a tensor. No page of one is touched
NOTES, PLANNED = [], collections.Counter()


def stand_in(makes_tensor_maps):
    def empty(*layout):
        NOTES.append(layout)
        return torch.empty(0)

    def direct_launcher(launch):
        maps = [("format",) for each in launch.arguments if hasattr(each, "block_shape") and makes_tensor_maps]
        kernel = launch.variant()
        return lambda *values: NOTES.append((kernel, values)), (), maps

    def plan_call(*arguments, plan=op.plan_call):
        PLANNED["calls"] += 1
        return plan(*arguments)

    compile_only.target(H100)
    Launch.compile, op.plan_call = lambda launch: launch, plan_call
    compat.direct_launcher, compat.current_device = direct_launcher, lambda: None
    compat.tensor_map_encoder = cache(lambda: lambda *arguments: arguments)
    cached_launch._THREAD.has_context = True
    names = cached_launch.binder(call_code.Form("", (0,), (0,), 1)).__globals__
    names.update(current_device=compat.current_device, current_stream=lambda index: 0, empty=empty)
    names["rebased"] = lambda each, base: (base.data_ptr(), each.shape, each.strides, each.block_shape)
    cached_launch.binder = sys.modules[op.Formulas.__module__].binder = call_code.binders(**names)


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def model_calls(n):
    """Give the calls of a decoder that has come to `n` tokens."""
    q, k, v, angles = empty(1, n, 32, 128), empty(1, n, 8, 128), empty(1, n, 8, 128), empty(1, n, 64, dtype=torch.float)
    keys, values, up = empty(2, 8, n, 128).transpose(1, 2), empty(2, 8, n, 128).transpose(1, 2), empty(n, 1, 14336)
    gdn = empty(n, 16, 128), empty(n, 16, 128), empty(n, 32, 128), empty(1, 32, 128, 128, dtype=torch.float)
    gates = empty(32), empty(n, 32), empty(32), empty(n, 32), empty(2, dtype=torch.int32)
    return {
        "decode": partial(ops.gqa_decode, empty(2, 1, 32, 128), keys, values),
        "prompt": partial(ops.attention, q, k, v, causal=True),
        "turn": partial(ops.attention, empty(2, 40, 32, 128), keys, values, causal=True),
        "prompts": partial(ops.attention, *(empty(4, n, heads, 128) for heads in (32, 8, 8)), causal=True),
        "gemm": partial(ops.gemm, empty(n, 4096), empty(4096, 4096)),
        "rmsnorm": partial(ops.rmsnorm, empty(n, 4096), empty(4096)),
        "stride": partial(ops.rmsnorm, empty(4, 4096 + n)[:, :4096], empty(4096)),
        "rope": partial(step_ops.rope, q, k, angles, angles, v=v, k_cache=empty(*k.shape), v_cache=empty(*k.shape)),
        "gated": partial(step_ops.gated, up, empty(*up.shape), out=up),
        "conv": partial(step_ops.short_conv, empty(2, n, 8192), empty(8192, 4), empty(2, 8192, 4)),
        "gdn": partial(ops.gdn_prefill, *gdn, *gates, inplace=True),
    }


def outcome(call, tensors, **overrides):
    NOTES.clear()
    with override(device=H100, **overrides):
        call.op([*tensors], tuple(getattr(call.args, name) for name in call.op.options))
    return [*NOTES]


def compare(function):
    """Return whether the calls launch what they would if planned, and how many of them had to be planned."""
    same, planned = True, 0
    for call in record_calls(function, dry=True, device=H100):
        given = {id(each): each for each in (call.tensors[meta.position] for meta in call.given)}
        if all(each.untyped_storage().nbytes() < MAX_BYTES for each in given.values()):
            on_cpu = {i: torch.empty_strided(each.shape, each.stride(), dtype=each.dtype) for i, each in given.items()}
            tensors, before = [on_cpu.get(id(each)) for each in call.tensors], PLANNED["calls"]
            got = outcome(call, tensors)
            planned += PLANNED["calls"] - before
            same &= got == outcome(call, tensors, observer=lambda call: None)
    return same, planned


def check_refusals():
    """Make bad calls of the kind that a formula has served."""
    (x, out), weight = torch.empty(2, 99, 64, dtype=torch.bfloat16), torch.empty(64, dtype=torch.bfloat16)
    with override(device=H100):
        for n in range(20, 30):
            ops.rmsnorm(x[:n], weight, out=out[:n])
        with pytest.raises(ValueError, match="shares memory"):
            ops.rmsnorm(x[:30], weight, out=x[1:31])
        with pytest.raises(ValueError, match="shape must be"):
            ops.rmsnorm(x[:31], weight, out=out[:30])


def main(makes_tensor_maps):
    stand_in(makes_tensor_maps)
    check_refusals()
    draw, wrong, planned = random.Random(0), [], collections.Counter()
    lengths = [*range(1200, 1300), *range(1, 40), *(round(2 ** draw.uniform(0, 14)) for _ in range(100))]
    for i, n in enumerate(lengths):
        for name, function in model_calls(n).items():
            same, count = compare(function)
            planned[name] += count if i < 100 else 0
            if not same:
                wrong.append(f"{name} {n}")
    for builtin in [*registry.builtins(), *registry.models()]:
        for each in op.REGISTERED.values():
            each._formulas.clear()
        axes = dict(draw.choice(builtin.workloads))
        name = draw.choice([*axes])
        for more in (0, 1, 2, 3, 16, 17, 64, 100, 1000, 1 - axes[name]):
            sizes = axes | {name: axes[name] + more}
            try:
                same, _ = compare(case_of(builtin.signature).ours(meta_inputs(builtin, sizes)))
            except ValueError:  # the axis is tied to another
                continue
            if not same:
                wrong.append(f"{builtin.name} {sizes}")
    return {"wrong": wrong, "planned_of_100": planned}


if __name__ == "__main__":
    print(json.dumps(main(sys.argv[1] == "maps")))
