"""A first call's kernels are compiled side by side, and the largest by a shorter way to the same machine code."""

import contextlib
import json
import textwrap
import threading
from types import SimpleNamespace

import pytest
import torch
from support.compiler import python
from support.examples import EXAMPLES

from floorline.hardware.device import H100
from floorline.kernels.runtime import compat, compile_ahead, selftest
from floorline.kernels.runtime.launch import Launch
from floorline.kernels.runtime.planned_call import record_calls

GPU = torch.device("cuda", 1)


@pytest.fixture
def current(monkeypatch):
    """Stand in for Triton's driver and for the GPU. Return each thread's current one."""
    local = threading.local()
    monkeypatch.setattr(torch.cuda, "device", lambda gpu: contextlib.nullcontext(setattr(local, "gpu", gpu)))
    monkeypatch.setattr(compat, "start_driver", lambda: None)
    monkeypatch.setattr(compat, "hash_triton", lambda: None)
    monkeypatch.setattr(compat, "specialization", lambda kernel, arguments: arguments)
    return local


def launches_of(warmup, *arguments):
    kernel = SimpleNamespace(cache_key="key", warmup=lambda argument, **options: warmup(argument))
    return lambda: [Launch(kernel, (1, 1, 1), (each,), {}) for each in arguments]


def test_each_kernel_is_compiled_once_for_the_gpu_beside_the_others_and_the_callers_work(current):
    together, compiled, threads = threading.Barrier(3, timeout=30), [], threading.active_count()

    def warmup(argument):
        together.wait()
        compiled.append((argument, current.gpu))

    compile_ahead.compile_ahead(launches_of(warmup, "a", "b", "a"), GPU, together.wait)
    assert sorted(compiled) == [("a", GPU), ("b", GPU)]
    assert threading.active_count() == threads


def test_cached_kernels_start_no_other_work(current, monkeypatch):
    monkeypatch.setattr(compile_ahead, "CACHED_SECONDS", 30)
    done = []
    compile_ahead.compile_ahead(launches_of(done.append, "a"), GPU, lambda: done.append("meanwhile"))
    assert done == ["a"]


def test_an_error_is_left_to_the_compile_that_follows(current):
    describe = launches_of(lambda argument: 1 / argument, 0)
    compile_ahead.compile_ahead(describe, GPU, lambda: None)
    with pytest.raises(ZeroDivisionError):
        describe()[0].compile()


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example.name)
def test_the_self_test_knows_the_launches_of_the_call_that_asks_for_it(example, monkeypatch):
    own = []

    def outcome(op, args, problem, plan, device, gpu):
        own.extend(selftest._own_launches(op, args, problem, plan))
        return selftest.Outcome("")

    monkeypatch.setattr(compat, "interpreting", lambda: False)
    monkeypatch.setattr(selftest, "outcome", outcome)
    arguments = example.arguments(device=torch.device("cpu"))
    calls = record_calls(lambda: example.op(**arguments), dry=True, device=H100)
    wanted = [each for call in calls if call.implementation == "hopper" for each in call.launches()]
    assert [(each.kernel.fn, each.grid) for each in own] == [(each.kernel.fn, each.grid) for each in wanted]


@pytest.mark.slow
def test_inlining_early_changes_no_machine_code():
    program = """
        import json, torch
        from floorline import ops
        from floorline.hardware.device import H100
        from floorline.kernels.runtime import compile_only
        from floorline.kernels.runtime.fingerprint import fingerprint
        from floorline.kernels.runtime.planned_call import record_calls
        compile_only.target(H100)
        q = torch.empty(1, 9, 16, 24, 2, 64, dtype=torch.bfloat16, device="meta")
        (call,) = record_calls(lambda: ops.neighborhood_attention_3d(q, q, q, (3, 5, 5)), dry=True, device=H100)
        (launch,) = call.launches()
        early = fingerprint([launch])
        launch.kernel.device_caches.clear()
        launch.kernel.device_caches.default_factory = launch.kernel.create_binder
        print(json.dumps([early, fingerprint([launch])]))
    """
    early, plain = json.loads(python("-c", textwrap.dedent(program)))
    assert early == plain
