"""What loading each part of floorline costs."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow


def loaded_by(program):
    listing = "; import sys; print(*{name.split('.')[0] for name in sys.modules})"
    return set(subprocess.check_output([sys.executable, "-c", program + listing], text=True).split())


def test_the_command_line_loads_nothing_heavy():
    assert not loaded_by("import floorline.cli.main") & {"torch", "triton", "numpy", "pydantic", "matplotlib", "scipy"}


def test_specs_and_plans_load_without_torch():
    program = (
        "from floorline.kernels import registry; registry.builtins(); import floorline.memory, floorline.trace.read"
    )
    assert not loaded_by(program) & {"torch", "triton"}


def test_the_ops_load_only_torch_and_touch_no_gpu():
    ours = loaded_by("import floorline, torch; floorline.ops.rmsnorm; assert not torch.cuda.is_initialized()")
    assert ours - loaded_by("import torch") - sys.stdlib_module_names == {"floorline"}


def test_the_reference_runs_without_triton():
    program = (
        "import sys; sys.modules['triton'] = None; import torch, floorline.ops as o; x = torch.ones(2); o.rmsnorm(x, x)"
    )
    assert "floorline" in loaded_by(program)


def test_the_fusion_analysis_loads_no_torch(tmp_path):
    rows = [f"f1,{variant},2048,1,{us}" for variant in ("stream", "graph", "fused") for us in (5, 6)]
    (timing := tmp_path / "timing.csv").write_text("\n".join(["fusion,variant,dim,batch,us_per_invocation", *rows]))
    arguments = ["fusion", "analyze", str(timing), "--plots", str(tmp_path)]
    program = "import floorline; floorline.fusion.Sequence; from floorline.cli.main import app"
    assert not loaded_by(f"{program}; app({arguments}, standalone_mode=False)") & {"torch", "triton"}
    assert (tmp_path / "parts.svg").is_file()
