import functools

import pytest
import torch
from support.kernels import DEVICE, generator, kernel

from floorline import ops, step_ops


@pytest.mark.parametrize("how", [kernel, functools.partial(ops.use, "reference")], ids=["kernel", "reference"])
@pytest.mark.parametrize("interleaved", [True, False])
@pytest.mark.parametrize(("heads", "size", "shared", "paired"), [(11, 128, False, True), (3, 20, True, False)])
def test_a_row_has_one_norm_and_each_pair_its_own_angle(how, interleaved, heads, size, shared, paired):
    tables = (1, 1, 3, size // 2) if shared else (2, heads, 3, size // 2)
    packed, weights, angles = (
        torch.randn(shape, generator=generator(seed), device=DEVICE)
        for seed, shape in enumerate([(2, 3, 3, heads, size), (2, heads * size), tables])
    )
    packed, angles = packed.bfloat16(), angles.transpose(1, 2)
    packed[:, :, 2] = torch.nan
    q, k, _ = packed.unbind(2)
    wide = angles.repeat_interleave(2, -1) if interleaved else angles
    more = {"k": k, "k_weight": weights[1]} if paired else {}
    with how():
        got = step_ops.row_rope(q, weights[0], wide.cos(), wide.sin(), **more, eps=0.1, interleaved=interleaved)
    assert (got[1] is not None) == paired
    for x, weight, result in zip((q, k) if paired else (q,), weights, got, strict=False):
        x = torch.nn.functional.rms_norm(x.double().flatten(2), weight.shape, weight.double(), 0.1).view(x.shape)
        pairs = x.unflatten(3, (-1, 2)) if interleaved else x.unflatten(3, (2, -1)).mT
        exact = torch.view_as_real(torch.view_as_complex(pairs.contiguous()) * (1j * angles.double()).exp())
        torch.testing.assert_close(
            result.double(), (exact if interleaved else exact.mT).flatten(3), rtol=2**-8, atol=1e-5
        )


def test_a_table_of_the_other_layout_is_named():
    q, table = torch.zeros(1, 2, 3, 8, dtype=torch.bfloat16), torch.ones(1, 2, 1, 4)
    with pytest.raises(ValueError, match=r"^cos: shape must be \[1, 2, 1, 8\]"):
        step_ops.row_rope(q, torch.ones(24), table, table)
