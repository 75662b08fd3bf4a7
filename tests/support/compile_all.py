"""Compile every kernel for a GPU that need not be there, and print what the compiler reports as JSON.

A process of its own, because the test process runs Triton's interpreter. With `--one-of-each` after the GPU's name,
each kernel is compiled for one plan alone.
"""

import dataclasses
import functools
import json
import sys

import torch

from floorline import ops
from floorline.hardware.datasheet import require_gpu
from floorline.hardware.device import from_datasheet
from floorline.kernels.runtime import compile_only, warmup
from floorline.kernels.runtime.planned_call import record_calls
from support.examples import EXAMPLES
from support.examples.gdn_prefill import packed
from support.examples.moe import layer
from support.step_calls import step_calls


def main():
    device = from_datasheet(require_gpu(sys.argv[1]))
    compile_only.target(device)
    launches = []
    for function in warmup.builtin_calls():
        for call in record_calls(function, dry=True, device=device):
            launches += warmup.launches_at_every_length(call)
    for example in EXAMPLES:
        function = functools.partial(example.op, **example.arguments(device=torch.device("cpu")))
        for call in record_calls(function, dry=True, device=device):
            launches += call.launches()
            launches += dataclasses.replace(call, problem=dataclasses.replace(call.problem, length=5000)).launches()
    for heads, size, counts in ((8, 128, None), (5, 96, None), (3, 10, torch.empty(2, dtype=torch.int64))):
        new = torch.empty(2, 5, heads, size, dtype=torch.bfloat16)
        append = functools.partial(ops.Int8KVCache(2, 64, heads, size).append, new, new, counts)
        launches += record_calls(append, dry=True, device=device)[0].launches()
    for width in (528, 288, 584):
        kv, cache = torch.empty(2, 512, dtype=torch.bfloat16), torch.empty(2, 4, width, dtype=torch.uint8)
        store = functools.partial(ops.store_mla_kv, kv, cache, torch.empty(2, dtype=torch.int32), layout="split")
        launches += record_calls(store, dry=True, device=device)[0].launches()
    for function in step_calls():
        launches += record_calls(function, dry=True, device=device)[0].launches()
    no_sequences = packed([5], 0, torch.device("cpu")) | {
        "state": None,
        "cu_seqlens": torch.zeros(1, dtype=torch.int64),
    }
    launches += record_calls(functools.partial(ops.gdn_prefill, **no_sequences), dry=True, device=device)[0].launches()
    many_tokens = functools.partial(ops.moe, **layer(300, width=256, inner=256, device=torch.device("cpu")))
    launches += record_calls(many_tokens, dry=True, device=device)[0].launches()
    small_heads = functools.partial(ops.gdn_prefill, **packed([5], 0, torch.device("cpu"), size=16), qk_l2norm=True)
    launches += record_calls(small_heads, dry=True, device=device)[0].launches()
    for example in EXAMPLES:  # portable kernels that no call on this GPU gets unasked
        function = functools.partial(example.op, **example.arguments(device=torch.device("cpu")))
        (call,), seen = (
            record_calls(function, dry=True, device=device, implementation="triton"),
            {each.kernel.fn for each in launches},
        )
        launches += [each for each in call.launches() if each.kernel.fn not in seen]
    if "--one-of-each" in sys.argv:
        launches = list({launch.kernel.fn: launch for launch in reversed(launches)}.values())
    kernels = {compiled.hash: compiled for compiled in (launch.compile() for launch in launches)}
    hashes = {(launch.variant(), launch.compile().hash) for launch in launches}
    assert len(hashes) == len(dict(hashes)), "two launches of one variant need different kernels"
    report = [
        {
            "name": compiled.name,
            "fault": compile_only.resources(compiled).fault(device),
            "instructions": [word for word in ("wgmma", "cp.async.bulk.tensor", ".v4") if word in compiled.asm["ptx"]],
        }
        for compiled in kernels.values()
    ]
    print(json.dumps(report))


if __name__ == "__main__":
    main()
