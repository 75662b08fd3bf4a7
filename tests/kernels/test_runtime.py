"""Pins, fallbacks, the self-test of Gluon kernels, and what is remembered between calls."""

import contextlib
import dataclasses
import gc
import json
import os
import subprocess
import sys
import weakref
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import triton
import triton.language as tl
from support.compiler import python
from support.examples import EXAMPLES
from support.kernels import DEVICE, kernel
from support.modes import unusual_modes
from support.paths import ROOT

from floorline import ops, step_ops
from floorline.hardware.datasheet import require_gpu
from floorline.hardware.device import A100, H100, from_datasheet
from floorline.kernels.gemm import op as gemm_op
from floorline.kernels.rmsnorm import op as rmsnorm_op
from floorline.kernels.runtime import compat, op, plan_choice, selftest
from floorline.kernels.runtime.launch import Launch
from floorline.kernels.runtime.overrides import Overrides
from floorline.kernels.runtime.plan_choice import device_info, warn_once
from floorline.kernels.runtime.planned_call import record_calls

BIG = torch.empty(4096, 4096, dtype=torch.bfloat16, device="meta")


def planned(device, function=lambda: ops.gemm(BIG, BIG)):
    return record_calls(function, dry=True, device=device)[0]


@pytest.fixture
def not_interpreting(monkeypatch):
    monkeypatch.setattr(compat, "interpreting", lambda: False)
    monkeypatch.setattr(selftest, "RECORDED_TRITON", (compat.triton_version(),))
    warn_once.cache_clear()


def test_every_public_op_has_examples():
    """The packers are plain torch. The cache object and the MLA writer keep state, and have tests of their own."""
    assert {example.op.__name__ for example in EXAMPLES} - {"_codes"} == {*ops.__all__} - {
        "use",
        "warmup",
        "Int8KVCache",
        "pack_mla_kv",
        "quantize_weights_fp4",
        "store_mla_kv",
        "unpack_mla_kv",
    }


def test_an_unknown_implementation_is_refused():
    with pytest.raises(ValueError, match="must be one of reference, triton, hopper, got 'cuda'"):
        ops.use("cuda")


def test_pins_choose_and_refuse(not_interpreting):
    assert planned(H100).implementation == "hopper"
    assert planned(A100).implementation == "triton"
    with ops.use("triton"):
        assert planned(H100).plan.kernel == "tma"
        with pytest.raises(RuntimeError, match="needs an SM80 or newer GPU, not CPU"):
            ops.rmsnorm(torch.ones(4), torch.ones(4))
    with ops.use("hopper"):
        assert planned(H100, lambda: ops.gemm(BIG[:1], BIG)).implementation == "hopper"
        with pytest.raises(RuntimeError, match="needs an SM90 GPU, not A100"):
            planned(A100)
        with pytest.raises(RuntimeError, match="rmsnorm cannot use the hopper implementation: there is none"):
            planned(H100, lambda: ops.rmsnorm(BIG, BIG[0]))


def test_the_interpreter_gets_no_plan_that_needs_ptx_even_for_a_gpus_tensors(monkeypatch):
    problem = planned(H100, lambda: ops.rmsnorm(BIG, BIG[0])).problem
    for interpreting in (False, True):
        monkeypatch.setattr(compat, "interpreting", lambda interpreting=interpreting: interpreting)
        assert plan_choice.choose_plan(rmsnorm_op._OP, None, problem, H100, Overrides())[0].pdl != interpreting


def test_an_ordinary_launch_differs_only_in_not_starting_early(not_interpreting):
    (usual,) = planned(H100, lambda: ops.gemm(BIG[:1], BIG)).launches()
    with step_ops.ordinary_launches():
        (ordinary,) = planned(H100, lambda: ops.gemm(BIG[:1], BIG)).launches()
    assert usual.options["launch_pdl"] and ordinary.options == {**usual.options, "launch_pdl": False}
    assert (ordinary.kernel, ordinary.grid) == (usual.kernel, usual.grid)


def test_an_old_gpu_gets_the_reference_and_a_warning(not_interpreting):
    with pytest.warns(UserWarning, match="slow reference.*not T4"):
        assert planned(from_datasheet(require_gpu("T4"))).implementation == "reference"


class TestSelfTest:
    @pytest.fixture(autouse=True)
    def unrecorded(self, not_interpreting, monkeypatch, tmp_path):
        monkeypatch.setenv("FLOORLINE_CACHE_DIR", str(tmp_path))
        monkeypatch.setattr(selftest, "RECORDED_TRITON", ())
        monkeypatch.setattr(selftest, "_outcomes", {})
        monkeypatch.setattr(selftest, "_retried_seconds", {})

    def selftest_gives(self, monkeypatch, *results):
        """Stand in for the GPU, and for the kernel's result, then the reference's. Return those not yet asked for."""
        pending, gpu = list(results), SimpleNamespace(crashed=False, made_current=[], given=[])

        def call():
            if isinstance(result := pending.pop(0), Exception):
                raise result
            gpu.crashed = result == "crash"
            return torch.full((2, 2), 0.0 if gpu.crashed else result, device="cpu")

        def synchronize():
            if gpu.crashed:
                raise RuntimeError("an illegal instruction was encountered")

        self.gpu = gpu
        monkeypatch.setattr(gemm_op._OP, "selftest", lambda device, dtype: gpu.given.append(device) or call)
        monkeypatch.setattr(selftest, "_kernel_hashes", lambda *arguments: "first")
        monkeypatch.setattr(plan_choice, "current_gpu", lambda: DEVICE)
        monkeypatch.setattr(
            torch.cuda, "device", lambda device: contextlib.nullcontext(gpu.made_current.append(device))
        )
        monkeypatch.setattr(torch.cuda, "current_stream", lambda device: SimpleNamespace(synchronize=synchronize))
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
        return pending

    def test_a_match_is_checked_once_and_kept_on_disk(self, monkeypatch):
        pending = self.selftest_gives(monkeypatch, 1.0, 1.0, 5.0, 1.0)
        assert planned(H100).implementation == "hopper"
        selftest._outcomes.clear()
        assert planned(H100).implementation == "hopper"
        assert pending == [5.0, 1.0]

    def test_a_changed_kernel_is_checked_again(self, monkeypatch):
        self.selftest_gives(monkeypatch, 1.0, 1.0, 5.0, 1.0)
        assert planned(H100).implementation == "hopper"
        selftest._outcomes.clear()
        monkeypatch.setattr(selftest, "_kernel_hashes", lambda *arguments: "second")
        with pytest.warns(UserWarning, match="does not match the reference"):
            assert planned(H100).implementation == "triton"

    @pytest.mark.parametrize("results", [(1.1, 1.0), (float("nan"), 1.0), ("crash",)])
    def test_a_failure_uses_triton_until_it_is_forgotten(self, monkeypatch, results):
        pending = self.selftest_gives(monkeypatch, *results, 1.0, 1.0)
        with pytest.warns(UserWarning, match="gemm uses its triton implementation"):
            call = planned(H100)
        assert (call.implementation, call.cacheable) == ("triton", True)
        selftest._outcomes.clear()  # as in a new process
        self.gpu.crashed = False
        with ops.use("hopper"), pytest.raises(RuntimeError, match=r"under Triton.*floorline doctor"):
            planned(H100)
        assert pending == [1.0, 1.0]
        selftest.forget_failures()
        assert planned(H100).implementation == "hopper"
        selftest.forget_failures()  # a pass stays
        assert planned(H100).implementation == "hopper"

    @pytest.mark.parametrize(
        "results", [(RuntimeError("no C compiler"),), (OSError("disk full"),), (1.0, torch.OutOfMemoryError())]
    )
    def test_an_exception_is_no_verdict(self, monkeypatch, tmp_path, results):
        self.selftest_gives(monkeypatch, *results, 1.0, 1.0)
        with pytest.warns(UserWarning, match=f"raised {type(results[-1]).__name__}: {results[-1]}"):
            call = planned(H100)
        assert (call.implementation, call.cacheable) == ("triton", False)
        assert not list(tmp_path.iterdir())
        assert planned(H100).implementation == "hopper"

    @pytest.mark.filterwarnings("ignore:gemm uses")
    def test_an_earlier_crash_is_not_blamed_on_the_kernel(self, monkeypatch):
        self.selftest_gives(monkeypatch, 1.0, 1.0)
        self.gpu.crashed = True
        assert planned(H100).implementation == "triton"
        self.gpu.crashed = False
        assert planned(H100).implementation == "hopper"

    @pytest.mark.filterwarnings("ignore:gemm uses")
    def test_a_process_stops_trying_a_kernel_that_keeps_raising(self, monkeypatch, tmp_path):
        pending = self.selftest_gives(monkeypatch, *[AttributeError("moved")] * 3)
        monkeypatch.setattr(selftest, "RETRY_SECONDS", 0.0)
        assert [planned(H100).cacheable for _ in range(3)] == [False, True, True]
        assert len(pending) == 1
        assert not list(tmp_path.iterdir())

    def test_it_runs_on_the_tensors_device(self, monkeypatch):
        self.selftest_gives(monkeypatch, 1.0, 1.0)
        other = torch.device(DEVICE.type, 1)
        call = planned(A100)
        plan_choice.choose_plan(gemm_op._OP, call.args, call.problem, H100, Overrides(), other)
        assert self.gpu.given == self.gpu.made_current == [other]

    def test_it_does_not_see_the_callers_modes(self, monkeypatch):
        self.selftest_gives(monkeypatch, 1 + 2**-8 + 2**-16, 1 - 2**-9 - 2**-16)  # 1.2% apart once they are in bf16
        with unusual_modes():
            assert planned(H100).implementation == "hopper"

    def test_a_capture_puts_the_check_off(self, monkeypatch):
        self.selftest_gives(monkeypatch, 1.0, 1.0)
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
        with pytest.warns(UserWarning, match=r"call floorline.ops.warmup\(\) first"):
            call = planned(H100)
        assert (call.implementation, call.cacheable) == ("triton", False)
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
        assert planned(H100).implementation == "hopper"

    @pytest.mark.gpu
    @pytest.mark.filterwarnings("error::UserWarning")
    @pytest.mark.skipif(device_info(DEVICE).sm != (9, 0), reason="needs an SM90 GPU")
    def test_the_real_kernel_passes(self):
        with unusual_modes():
            assert planned(device_info(DEVICE)).implementation == "hopper"
        assert [each.failure for each in selftest._outcomes.values()] == [""]


@pytest.mark.slow
def test_threads_bind_only_kernels_that_stay_loaded():
    assert json.loads(python("-m", "support.first_calls")) == []


@pytest.mark.slow
@pytest.mark.gpu
def test_many_threads_make_their_first_calls_at_once():
    names = ["rmsnorm", "gemm", "gemm-waves", "gqa_decode"]
    assert json.loads(python("-m", "support.first_calls", *names)) == []


@pytest.mark.slow
def test_the_variable_alone_gives_a_right_interpreter_on_any_thread():
    path = os.pathsep.join([str(ROOT / "tests"), os.environ.get("PYTHONPATH", "")])
    command = [sys.executable, "-m", "support.first_calls", "rmsnorm", "gemm-unaligned"]
    found = subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": path})
    assert json.loads(found) == []


@pytest.mark.slow
def test_the_variable_set_too_late_is_named():
    program = """if True:
        import os, pytest, torch, triton
        from floorline import ops
        os.environ["TRITON_INTERPRET"] = "1"
        with ops.use("triton"), pytest.raises(RuntimeError) as caught:
            ops.rmsnorm(torch.ones(4), torch.ones(4))
        print(caught.value)
    """
    assert "must be set before Triton is imported" in python("-c", program)


def test_remembered_calls_keep_no_tensor_alive():
    x, weight = torch.ones(3, 24, device=DEVICE), torch.ones(24, device=DEVICE)
    with kernel():
        watched = [weakref.ref(t) for t in (x, weight, ops.rmsnorm(x, weight))]
    del x, weight
    gc.collect()
    assert [ref() for ref in watched] == [None] * 3


def test_what_is_remembered_is_bounded(monkeypatch):
    monkeypatch.setattr(op, "MAX_SHAPES", 4)
    for rows in range(1, 20):
        assert ops.rmsnorm(torch.ones(rows, 4), torch.ones(4), 0.0).sum() == 4 * rows
    assert len(rmsnorm_op._OP._cache) <= 4


@pytest.mark.parametrize("with_dynamo", [True, False])
def test_the_layout_guard_notices_every_change(monkeypatch, with_dynamo):
    if not with_dynamo:
        monkeypatch.delattr(torch._C._dynamo.guards, "TensorGuards")
    a, b = torch.ones(4, 4), torch.ones(4)
    guard = compat.layout_guard([a, b], [[4, 4], [4]], [[4, 1], [1]])
    assert guard(a.clone(), b.clone())
    for changed in (a.T, a[:3], a.half(), a.to("meta"), a[None], a.clone().requires_grad_(), None, 1.0):
        assert not guard(changed, b)
    assert not guard(a, b[:2])


def test_calls_that_differ_only_in_which_tensors_they_give_do_not_share_a_launch():
    x, y, weight = (torch.randn(shape, device=DEVICE) for shape in ((3, 8), (3, 8), (8,)))
    shifted = torch.cat([x[0, :1], x.flatten()])[1:].view(3, 8)
    for first, residual in [(x, None), (x, x), (x, y), (shifted, y), (y, shifted), (shifted, shifted)] * 2:
        wanted = torch.nn.functional.rms_norm(first if residual is None else first + residual, [8], weight, 0.0)
        with kernel():
            torch.testing.assert_close(ops.rmsnorm(first, weight, 0.0, residual=residual), wanted)
    with pytest.raises(TypeError, match=r"residual: must be a dense torch\.Tensor, got float"):
        ops.rmsnorm(x, weight, 0.0, residual=1.0)


def test_warmup_checks_its_arguments():
    with pytest.raises(ValueError, match=r"weight: shape must be \[4096\]"):
        ops.warmup(ops.rmsnorm, BIG, BIG)
    with pytest.raises(TypeError, match="must be an op"):
        ops.warmup("rmsnorm")


def test_a_plan_is_shown_by_its_fields():
    call = planned(A100, lambda: ops.rmsnorm(BIG, BIG[0]))
    assert dataclasses.asdict(call.plan) == {"rows": 1, "block": 4096, "warps": 8, "early_weight": True, "pdl": False}


@triton.jit
def _round_and_multiply(values, rounded, product, steps):
    cell = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    x = tl.load(values + cell).to(tl.bfloat16)
    total = tl.zeros((16, 16), tl.float32)
    for _ in range(steps):
        total = tl.dot(x, x, total)
    tl.store(rounded + cell, x)
    tl.store(product + cell, total)


def test_the_interpreter_rounds_multiplies_and_loops_as_a_gpu_does():
    values = torch.randn(16, 16, generator=torch.Generator().manual_seed(0)).to(DEVICE)
    values[0, :2] = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8])  # ties
    rounded, product = torch.empty_like(values, dtype=torch.bfloat16), torch.empty_like(values)
    _round_and_multiply[(1,)](values, rounded, product, 3)
    assert torch.equal(rounded, values.bfloat16())
    torch.testing.assert_close(product, 3 * rounded.float() @ rounded.float(), rtol=1e-4, atol=1e-4)


@triton.jit
def _bf16_arithmetic(values, results):
    i = tl.arange(0, 16)
    x = tl.load(values + i)
    tl.store(results + i, tl.where(x < i.to(tl.bfloat16), x * x, x + x).to(tl.float16))


def test_the_interpreter_computes_on_bf16_values_and_not_their_bits():
    x = torch.linspace(20, -20, 16, device=DEVICE).bfloat16()
    results = torch.empty_like(x, dtype=torch.float16)
    _bf16_arithmetic[(1,)](x, results)
    assert torch.equal(results, torch.where(x < torch.arange(16, device=DEVICE), x * x, x + x).half())


@pytest.mark.parametrize("by_torch", [True, False])
def test_a_kernel_is_assembled_by_the_users_ptxas_but_not_by_the_one_that_torch_compile_sets(monkeypatch, by_torch):
    chosen = str(Path(torch.__file__).parent / "bin" / "ptxas") if by_torch else "/opt/cuda/bin/ptxas"
    monkeypatch.setenv("TRITON_PTXAS_PATH", chosen)
    kernel = SimpleNamespace(warmup=lambda **options: os.environ.get("TRITON_PTXAS_PATH"))
    assert Launch(kernel, (1, 1, 1), (), {}).compile() == (None if by_torch else chosen)
    assert os.environ["TRITON_PTXAS_PATH"] == chosen
