"""The SGLang plugin. Importing SGLang patches transformers, so `sglang_cases/` runs in a process of its own."""

import importlib.metadata
import os
import subprocess
import sys

import pytest
from support.paths import ROOT

SGLANG = os.environ.get("FLOORLINE_TEST_SGLANG")


@pytest.mark.parametrize("setting", [None, "", "0"])
def test_without_the_variable_the_entry_point_imports_nothing(setting, monkeypatch):
    monkeypatch.delenv("FLOORLINE_SGLANG", raising=False)
    if setting is not None:
        monkeypatch.setenv("FLOORLINE_SGLANG", setting)
    (entry,) = importlib.metadata.entry_points(group="sglang.srt.plugins", name="floorline")
    program = f"import sys, {entry.module} as m; m.{entry.attr}(); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()
    assert not [name for name in modules if name.startswith(("torch", "triton", "sglang", "floorline.kernels"))]


@pytest.mark.slow
@pytest.mark.skipif(not SGLANG, reason="FLOORLINE_TEST_SGLANG names no folder with SGLang; `.ci/run` installs one")
def test_sglangs_own_layers_and_back_ends_run_our_ops():
    offline = {"SGLANG_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), SGLANG]))
    command = [sys.executable, "-m", "pytest", "-q", "-o", "python_files=*_cases.py", "tests/integrations/sglang_cases"]
    done = subprocess.run(
        command, cwd=ROOT, env=os.environ | offline | {"PYTHONPATH": path}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-6000:]
