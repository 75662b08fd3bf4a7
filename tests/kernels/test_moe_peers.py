"""The repacking of weights for `moe`'s peers."""

import pytest
import torch
from support.examples.moe import layer
from support.kernels import DEVICE, generator

from floorline.kernels.moe import peers


def test_repacking_in_parts_gives_the_whole_and_follows_new_values(monkeypatch):
    inputs = layer(1, experts=5)
    monkeypatch.setattr(peers, "REPACKED_BYTES", 2 * inputs["w2"][0].numel())
    made, refresh = peers._repacked(inputs, ("w2",), lambda name, plain: plain.flip(1))
    address = made["w2"].data_ptr()
    inputs["w2"] += 1
    refresh()
    assert torch.equal(made["w2"], inputs["w2"].flip(1)) and made["w2"].data_ptr() == address


def test_padding_adds_weights_of_zero_to_both_widths():
    inputs = layer(1, width=96, inner=32)
    padded = {name: peers._padded(name, inputs[name], 128, 64) for name in ("w13", "w13_scale", "w2", "w2_scale")}
    assert [each.shape[1:] for each in padded.values()] == [(2, 64, 64), (2, 64, 4), (128, 32), (128, 2)]
    assert torch.equal(padded["w13"][:, 1, :32, :48], inputs["w13"][:, 32:])
    assert all(padded[name].sum() == inputs[name].sum() for name in ("w13", "w2"))


def test_the_hopper_value_layout_is_that_of_triton_kernels():
    layout = pytest.importorskip("triton_kernels.tensor_details.layout")
    from floorline.kernels.moe.peer_kernels import to_hopper_value_layout

    codes = torch.randint(0, 256, (2, 80, 48), generator=generator(), device=DEVICE, dtype=torch.uint8)
    wanted = layout.HopperMXValueLayout((2, 96, 80), 1).swizzle_data(codes.mT).mT
    assert torch.equal(to_hopper_value_layout(codes), wanted)
