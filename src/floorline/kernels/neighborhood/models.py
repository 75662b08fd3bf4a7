"""Neighbourhood attention in the model set: a stage of LTX-2.5's decoder, in three other forms."""

from dataclasses import replace

from floorline.kernels.neighborhood.spec import BUILTINS
from floorline.kernels.spec_types import table

_STAGE = replace(BUILTINS[1], workloads=table("B T Y X", (1, 9, 32, 48), (1, 18, 34, 60)))

MODELS = (
    replace(_STAGE, name=f"{_STAGE.name}_fp16", description="A video decoder's stage in fp16.", dtype="float16"),
    replace(
        _STAGE,
        name="neighborhood_attention_3d_h8_d128_kt3_ky7_kx7",
        description="A video decoder's stage with heads of 128.",
        constants={**_STAGE.constants, "H": 8, "D": 128},
    ),
    replace(
        _STAGE,
        name=f"{_STAGE.name}_large_scores",
        description="A video decoder's stage in which most queries have a score above 80.",
        scalars={**_STAGE.scalars, "scale": 5.0},  # the scores' deviation is then 40, and the largest of 147 about 105
    ),
)
