"""Small calls of every op, one for each way of using it, in a module per family. The promises are tested on all."""

import importlib

from floorline.kernels.registry import FAMILIES

EXAMPLES = tuple(example for family in FAMILIES for example in importlib.import_module(f"{__name__}.{family}").EXAMPLES)
