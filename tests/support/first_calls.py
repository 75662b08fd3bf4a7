"""Make many threads' first calls at once, and print as JSON what went wrong. A process of its own, to be the first."""

import gc
import itertools
import json
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import torch

from floorline import ops
from floorline.hardware.device import H100
from floorline.kernels.runtime.planned_call import record_calls
from floorline.measure.compare import same_bits
from support.examples import EXAMPLES
from support.kernels import as_tuple, faults, kernel

THREADS = 16


def at_once(function):
    """Return `function(i)` of each thread. The threads are new, so none has a CUDA context yet."""
    barrier = threading.Barrier(THREADS)

    def run(i):
        barrier.wait()
        return function(i)

    with ThreadPoolExecutor(THREADS) as pool:
        return list(pool.map(run, range(THREADS)))


def with_stand_in_driver():
    """Return the launches that reach a kernel which is not loaded. The compiler is real, and no GPU is needed."""
    import triton

    from floorline.kernels.runtime import compile_only

    loaded, handles, launched, failures = set(), itertools.count(1), [], [RuntimeError("out of memory")]

    def load_binary(*_):
        time.sleep(0.05)  # the driver releases the GIL too
        if failures:
            raise failures.pop()
        loaded.add(handle := next(handles))
        return handle, handle, 32, 0, 1024

    class Launcher:
        global_scratch_size = 1  # so that every Triton calls it in one way

        def __init__(self, *_):
            pass

        def __call__(self, x, y, z, stream, function, *_):
            launched.append(function)

    compile_only.target(H100)
    limits = {"max_shared_mem": H100.shared_bytes}
    driver = triton.runtime.driver.active
    driver.launcher_cls = Launcher
    driver.utils = SimpleNamespace(
        load_binary=load_binary, unload_module=loaded.remove, get_device_properties=lambda _: limits
    )
    weight = torch.empty(64, device="meta")
    (call,) = record_calls(lambda: ops.rmsnorm(weight.new_empty(3, 64), weight), dry=True, device=H100)
    (launch,) = call.launches()

    def bind(i):
        time.sleep(0.01 * i)
        try:
            return launch.direct()
        except RuntimeError:  # the one load that fails
            return launch.direct()

    bound = at_once(bind)
    launch.kernel.device_caches.clear()
    gc.collect()
    for run, values, _ in bound:
        run(*values)
    assert len(launched) == THREADS
    return [function for function in launched if function not in loaded]


def for_real(names):
    """Return what differs from the reference, or between a first call and a cached one, on the GPU or interpreted."""
    examples = [example for example in EXAMPLES if example.name in names]
    assert len(examples) == len(names)
    calls = [(examples[i % len(examples)], i // len(examples) % 2) for i in range(THREADS)]
    arguments = [example.arguments(example.length + more) for example, more in calls]

    def call(i):
        with kernel():
            return as_tuple(calls[i][0].op(**arguments[i]))

    firsts = at_once(call)
    gc.collect()
    wrong = []
    for (example, _), inputs, first, again in zip(calls, arguments, firsts, at_once(call), strict=True):
        with ops.use("reference"):
            wrong += faults(example.definition, first, example.op(**inputs))
        if not all(map(same_bits, first, again)):
            wrong.append(f"{example.name} changed")
    return wrong


if __name__ == "__main__":
    print(json.dumps(for_real(sys.argv[1:]) if sys.argv[1:] else with_stand_in_driver()))
