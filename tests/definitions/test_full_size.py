"""The built-in definitions at their real sizes, where the tuned kernels run and a race has room to show."""

import pytest
import torch
from support.kernels import BUILTINS, DEVICE, as_tuple, generator

from floorline.kernels.case_types import build_inputs, case_of, meta_inputs
from floorline.kernels.runtime import selftest
from floorline.kernels.runtime.plan_choice import device_info
from floorline.kernels.runtime.planned_call import record_calls
from floorline.measure.compare import same_bits

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("builtin", BUILTINS.values(), ids=list(BUILTINS))]


def median_workload(builtin):
    """Among those under 512 MiB, if there are any."""
    sizes = [builtin.signature.work({**builtin.constants, **each}, builtin.dtypes) for each in builtin.workloads]
    order = sorted((work.read_bytes + work.write_bytes, i) for i, work in enumerate(sizes))
    return builtin.workloads[order[sum(size < 2**29 for size, _ in order) // 2][1]]


def test_200_calls_on_two_streams_at_once_give_the_same_bits(builtin):
    call = case_of(builtin.signature).ours(build_inputs(builtin, median_workload(builtin), generator()))
    first, streams = as_tuple(call()), [torch.cuda.Stream(), torch.cuda.Stream()]
    for _ in range(100):
        torch.cuda.synchronize()
        results = []
        for stream in streams:
            with torch.cuda.stream(stream):
                torch.cuda._sleep(200_000)  # so that the first call has not ended when the second is launched
                results += as_tuple(call())
        torch.cuda.synchronize()
        assert all(map(same_bits, results, first * 2))
    del call, first, results
    torch.cuda.empty_cache()


def test_its_hopper_kernels_pass_the_selftest_that_an_unrecorded_triton_asks_for(builtin):
    case, calls = case_of(builtin.signature), {}
    for axes in builtin.workloads:
        calls |= {
            call.plan: call
            for call in record_calls(case.ours(meta_inputs(builtin, axes)), dry=True, device=device_info(DEVICE))
        }
    faults = {
        plan: selftest._run(c.op, plan, DEVICE, *c.op.selftest_form(c.args))
        for plan, c in calls.items()
        if c.implementation == "hopper"
    }
    if not faults:
        pytest.skip("it has none on this GPU")
    assert set(faults.values()) == {""}, faults
