"""The small ops between a decoder's products and its attention, for the adapters. They are not public."""

from floorline.kernels.axial_rope.op import axial_rope
from floorline.kernels.expert_gemv.op import expert_gemv
from floorline.kernels.gating.op import gated
from floorline.kernels.rope.op import rope
from floorline.kernels.rope_int8.op import rope_int8
from floorline.kernels.row_rope.op import row_rope
from floorline.kernels.runtime.overrides import ordinary_launches
from floorline.kernels.short_conv.op import short_conv

__all__ = ["axial_rope", "expert_gemv", "gated", "ordinary_launches", "rope", "rope_int8", "row_rope", "short_conv"]
