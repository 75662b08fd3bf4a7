"""The fingerprint follows instructions and launches, and ignores names."""

import json
import textwrap

import pytest
from support.compiler import python

pytestmark = pytest.mark.slow

KERNEL = '''
@triton.jit
def {name}({x}, count, BLOCK: tl.constexpr):
    """{doc}"""
    index = tl.arange(0, BLOCK)
    tl.store({x} + index, tl.load({x} + index, index < count) * {factor}, index < count)
'''
BASE = {"name": "scale", "x": "x", "doc": "Scale.", "factor": 2.0, "grid": 1, "count": 100, "stride": 1, "warps": 4}
SAME = [{"name": "renamed"}, {"x": "values"}, {"doc": "Two\nlines."}]
DIFFERENT = [{"factor": 3.0}, {"grid": 2}, {"count": 101}, {"stride": 2}, {"warps": 2}]


def test_only_what_the_gpu_sees_changes_the_fingerprint(tmp_path):
    program = """
        import json, torch, triton, triton.language as tl
        from floorline.hardware.device import H100
        from floorline.kernels.runtime import compile_only
        from floorline.kernels.runtime.fingerprint import fingerprint
        from floorline.kernels.runtime.launch import Launch
        from floorline.kernels.runtime.tensor_meta import TensorMeta
        compile_only.target(H100)
        found = []
    """
    launch = """
        x = TensorMeta("x", 0, (128,), ({stride},), torch.float32, 0)
        found.append(fingerprint([Launch({name}, ({grid}, 1, 1), (x, {count}, 128), dict(num_warps={warps}))]))
    """
    cases = [(KERNEL + textwrap.dedent(launch)).format(**BASE | change) for change in ({}, *SAME, *DIFFERENT)]
    script = tmp_path / "kernels.py"
    script.write_text(textwrap.dedent(program) + "".join(cases) + "print(json.dumps(found))")
    base, *others = json.loads(python(script))
    assert [each == base for each in others] == [True] * len(SAME) + [False] * len(DIFFERENT)


def test_the_self_test_is_keyed_by_the_kernels_that_it_launches():
    program = """
        import json, torch
        from floorline.hardware.device import H100
        from floorline.kernels.gemm import op, plan
        from floorline.kernels.runtime import compile_only
        from floorline.kernels.runtime import selftest
        compile_only.target(H100)
        plans = [plan.default(plan.Problem(rows, 4096, 4096, True), H100) for rows in (4096, 4096, 1)]
        torch.cuda.is_current_stream_capturing = lambda: True  # so that nothing is compiled ahead, on a GPU
        print(json.dumps([selftest._kernel_hashes(op._OP, each, H100, None, list) for each in plans]))
    """
    first, again, other = json.loads(python("-c", textwrap.dedent(program)))
    assert first == again != other
