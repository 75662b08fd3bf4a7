import functools

import pytest
import torch
from support.kernels import DEVICE, generator, kernel

from floorline import ops, step_ops


@pytest.mark.parametrize("how", [kernel, functools.partial(ops.use, "reference")], ids=["kernel", "reference"])
@pytest.mark.parametrize(("heads", "channels", "normed"), [(4, (16, 24, 24), True), (3, (2, 10, 8), False)])
def test_each_pair_turns_by_its_own_axis(how, heads, channels, normed):
    size, grid = sum(channels), (3, 2, 11)
    x, weight, angles = (
        torch.randn(shape, generator=generator(seed), device=DEVICE)
        for seed, shape in enumerate([(2, *grid, heads, size), (size,), (11, size // 2)])
    )
    x, turns = x.bfloat16(), torch.view_as_real((1j * angles).exp()).flatten(1)
    exact = 0.5 * (torch.nn.functional.rms_norm(x.double(), [size], weight.double(), 0.1) if normed else x.double())
    parts, weight = [], weight if normed else None
    for axis, (part, own) in enumerate(zip(exact.split(channels, -1), turns.split(channels, 1), strict=True)):
        pairs, turn = (torch.view_as_complex(t.double().unflatten(-1, (-1, 2)).contiguous()) for t in (part, own))
        parts.append((pairs.movedim(1 + axis, -2) * turn[: grid[axis]]).movedim(-2, 1 + axis))
    with how():
        step_ops.axial_rope(x, turns, channels[0], size - channels[2], weight=weight, eps=0.1, scale=0.5, out=x)
    torch.testing.assert_close(x.double(), torch.view_as_real(torch.cat(parts, -1)).flatten(-2), rtol=2**-8, atol=1e-5)


def test_a_table_that_is_too_short_is_named():
    x = torch.zeros(1, 2, 5, 3, 1, 8, dtype=torch.bfloat16)
    with pytest.raises(ValueError, match=r"^turns: needs 5 positions, got 4"):
        step_ops.axial_rope(x, torch.ones(4, 8), 2, 4)
