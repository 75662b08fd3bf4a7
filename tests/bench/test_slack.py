"""A peer in a narrower format gets wider tolerances, and its real error is recorded."""

import pytest
import torch
from bench import sets

from floorline.bench.check import inputs
from floorline.bench.check.outputs import OutputChecker
from floorline.definitions.builtin import builtin_set
from floorline.kernels.case_types import Prepared


@pytest.mark.parametrize(("off", "slack", "passes"), [(0.05, 1, False), (0.05, 32, True), (1.0, 32, False)])
def test_slack_widens_the_tolerance_and_hides_no_error(off, slack, passes):
    (job,) = sets.plan(builtin_set(), sets.GPU, named=["rmsnorm_h4096"], shapes=[{"batch_size": 2}])
    checker = OutputChecker(job, torch.device("cpu"))
    checker.load(inputs.make_golden(job, job.workloads[0], torch.device("cpu")))
    ((name, exact),) = checker.golden.expected.items()
    prepared = Prepared(lambda: (exact * (1 + off)).bfloat16(), slack=slack)
    found = checker.check(prepared, prepared.call, [name], any_dtype=False)
    assert (found.status == "PASSED") == passes
    assert found.max_absolute == pytest.approx(off * exact.abs().max().item(), rel=0.1)
