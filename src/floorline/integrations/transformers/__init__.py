"""floorline's kernels, and an INT8 cache, for Hugging Face models:

from floorline.integrations.transformers import enable
enable(model)
"""

import importlib.util

if importlib.util.find_spec("transformers") is None:
    raise ModuleNotFoundError(f"{__name__} needs `pip install 'floorline[transformers]'`", name="transformers")

from floorline.integrations.transformers.adapter import enable
from floorline.integrations.transformers.cache import Int8Cache

__all__ = ["Int8Cache", "enable"]
