"""An INT8 cache, and attention straight from it, for Hugging Face decoders:

from floorline.integrations.transformers import Int8Cache
model.generate(**inputs, cache=Int8Cache(model))
"""

import importlib.util

if importlib.util.find_spec("transformers") is None:
    raise ModuleNotFoundError(f"{__name__} needs `pip install 'floorline[transformers]'`", name="transformers")

from floorline.integrations.transformers.cache import Int8Cache

__all__ = ["Int8Cache"]
