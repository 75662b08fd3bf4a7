"""Every GPU kernel compiles, without spilling, on a machine that has no GPU."""

import json
import os
import re
import textwrap

import pytest
from support.compiler import python
from support.paths import ROOT

from floorline.kernels.runtime import compat

pytestmark = pytest.mark.slow
KNOWN_SPILLS = {
    "3.8.0": [("mla_prefill_kernel", "spills 16 bytes a thread")],
}


def kernels(*, gluon):
    """The names of all but the INT8 paper's variants, which have a test of their own."""
    paths = (ROOT / "src/floorline/kernels").glob("*/**/*.py")
    paths = (path for path in paths if gluon or "hopper" not in path.relative_to(ROOT).parts)
    sources = [path.read_text() for path in paths if path.name != "paper_kernels.py" and path.parent.name != "runtime"]
    chosen = [source for source in sources if gluon or "runtime.gluon import" not in source]
    return {name for source in chosen for name in re.findall(r"^def (\w+_kernel)\(", source, re.MULTILINE)}


def test_every_kernel_compiles_for_sm_90():
    report = json.loads(python("-m", "support.compile_all", "H100"))
    known = KNOWN_SPILLS.get(compat.triton_version(), [])
    assert [(each["name"], each["fault"]) for each in report if each["fault"]] == known  # as docs/limits.md says
    assert {each["name"] for each in report} == kernels(gluon=True)
    for each in report:
        if each["name"] in ("gemm_tma_kernel", "gemm_cluster_kernel", "attention_streaming_kernel"):
            assert {"wgmma", "cp.async.bulk.tensor"} <= set(each["instructions"])
        if each["name"] == "gdn_decode_kernel":
            assert ".v4" in each["instructions"]


@pytest.mark.parametrize("folder", os.environ.get("FLOORLINE_TEST_TRITONS", "").split())
def test_each_kernel_compiles_under_the_releases_in_between(folder, monkeypatch):
    """The variable lists folders that each hold a release of Triton. `.ci/run` sets it."""
    monkeypatch.setenv("PYTHONPATH", folder, prepend=os.pathsep)
    assert python("-c", "import triton; print(triton.__file__)").startswith(folder)
    report = json.loads(python("-m", "support.compile_all", "H100", "--one-of-each"))
    assert {each["name"] for each in report} == kernels(gluon=True)
    assert [each for each in report if "shared memory" in (each["fault"] or "")] == []


def test_the_portable_kernels_compile_for_sm_80():
    report = json.loads(python("-m", "support.compile_all", "A100"))
    assert [each for each in report if each["fault"]] == []
    assert {each["name"] for each in report} == kernels(gluon=False) - {"gemm_tma_kernel"}


def test_a_spill_and_too_much_shared_memory_are_noticed():
    program = """
        import json, torch
        from floorline import ops
        from floorline.hardware.device import H100
        from floorline.kernels.gemm.plan import Plan
        from floorline.kernels.runtime import compile_only
        from floorline.kernels.runtime.planned_call import record_calls
        compile_only.target(H100)
        a = torch.empty(512, 4096, dtype=torch.float16, device="meta")
        plans = Plan("pointers", 16, 512, 64, 2, warps=1), Plan("tma", 64, 64, 256, 5)
        calls = [record_calls(lambda: ops.gemm(a, a), dry=True, device=H100, plan=plan)[0] for plan in plans]
        print(json.dumps([compile_only.resources(call.launches()[0].compile()).fault(H100) for call in calls]))
    """
    spill, shared = json.loads(python("-c", textwrap.dedent(program)))
    assert spill.startswith("spills")
    assert "shared memory" in shared


def test_decode_kernels_avoid_the_shuffles_and_casts_that_newer_releases_would_add():
    program = """
        import json
        from floorline.hardware.device import H100
        from floorline.kernels import registry
        from floorline.kernels.case_types import case_of, meta_inputs
        from floorline.kernels.runtime import compile_only
        from floorline.kernels.runtime.planned_call import record_calls
        compile_only.target(H100)
        entries = {each.name: each for each in (*registry.builtins(), *registry.models())}
        def ptx(name):
            entry = entries[name]
            call = case_of(entry.signature).ours(meta_inputs(entry, entry.workloads[-1]))
            return record_calls(call, dry=True, device=H100)[0].launches()[0].compile().asm["ptx"]
        gdn, fp8 = ptx("gdn_decode_qk4_v8_d128_k_last"), ptx("gqa_decode_fp8_h32_kv8_d128_ps16")
        print(json.dumps([gdn.count("shfl.sync"), fp8.count(".bf16.f16")]))
    """
    assert json.loads(python("-c", textwrap.dedent(program))) == [16, 0]


def test_the_streaming_kernel_finds_its_tensor_maps_and_overlaps_its_wgmmas():
    """It names the maps by their places among Triton's PTX parameters, and takes its buffer to start shared memory."""
    program = r"""
        import json, re, subprocess, tempfile, torch, triton
        from floorline import ops
        from floorline.hardware.device import H100
        from floorline.kernels.runtime import compile_only
        from floorline.kernels.runtime.planned_call import record_calls
        compile_only.target(H100)
        q = torch.empty(1, 4096, 4, 128, dtype=torch.bfloat16, device="meta")
        (call,) = record_calls(lambda: ops.attention(q, q, q), dry=True, device=H100)
        (launch,) = call.launches()
        compiled = launch.compile()
        with tempfile.NamedTemporaryFile() as cubin:
            cubin.write(compiled.asm["cubin"])
            cubin.flush()
            sass = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-sass", cubin.name], text=True)
        ptx, own_bytes = compiled.asm["ptx"], launch.arguments[-1].smem_bytes.value
        declared, named = (sorted(set(re.findall(form, ptx))) for form in (r"(\w+)\[128\]", r"(\w+); cvta.param"))
        tritons_own = [int(offset) - own_bytes for offset in re.findall(r"\[global_smem\+(\d+)\]", ptx)]
        print(json.dumps([declared, named, tritons_own, sass.count("WARPGROUP.DEPBAR")]))
    """
    declared, named, tritons_own, waits = json.loads(python("-c", textwrap.dedent(program)))
    assert declared == named and len(named) == 4
    assert min(tritons_own) >= 0
    assert waits == 4  # ptxas adds one to each wgmma where it has to serialise them


def test_the_int8_kernels_have_the_access_patterns_of_their_names():
    """Bytes of each access that a thread makes to the floats, the codes and shared memory, from the PTX."""
    expected = {
        "naive": {"floats": [4], "codes": [1], "shared": [], "barriers": 0},
        "tiled": {"floats": [4], "codes": [1], "shared": ["st", "ld"], "barriers": 1},
        "coarsened": {"floats": [4] * 4, "codes": [1] * 4, "shared": [], "barriers": 0},
        "vectorized": {"floats": [16], "codes": [4], "shared": [], "barriers": 0},
        "default": {"floats": [16] * 4, "codes": [4] * 4, "shared": [], "barriers": 0},
    }
    report = json.loads(python("-m", "support.kv_accesses"))
    assert report == {"kv_int8_quantize": expected, "kv_int8_dequantize": expected}


def test_tritons_defaults_for_fusion_and_fp32_products_change_no_instruction(monkeypatch):
    """The portable kernels of these two ops are the ones that multiply fp32 tiles."""
    program = """
        import functools, json, torch, warnings
        from floorline.hardware.device import H100
        from floorline.kernels.runtime import compile_only
        from floorline.kernels.runtime.fingerprint import fingerprint
        from floorline.kernels.runtime.planned_call import record_calls
        from support.examples import fused_gemv, gdn_prefill
        compile_only.target(H100)
        warnings.filterwarnings("error", ".*FP_FUSION")
        found = []
        for example in (fused_gemv.EXAMPLES[0], gdn_prefill.EXAMPLES[0]):
            function = functools.partial(example.op, **example.arguments(length=24, device=torch.device("cpu")))
            (call,) = record_calls(function, dry=True, device=H100, implementation="triton")
            found.append(fingerprint(call.launches()))
        print(json.dumps(found))
    """
    usual = python("-c", textwrap.dedent(program))
    monkeypatch.setenv("TRITON_DEFAULT_FP_FUSION", "0")
    monkeypatch.setenv("TRITON_F32_DEFAULT", "tf32x3")
    assert python("-c", textwrap.dedent(program)) == usual
