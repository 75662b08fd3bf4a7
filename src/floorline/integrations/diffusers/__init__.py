"""floorline's attention in a diffusers pipeline, or in one of its models:

from floorline.integrations.diffusers import enable
enable(pipe)
"""

import importlib.metadata
import importlib.util

if importlib.util.find_spec("diffusers") is None:
    raise ModuleNotFoundError(f"{__name__} needs `pip install 'floorline[diffusers]'`", name="diffusers")

try:
    from floorline.integrations.diffusers.adapter import enable
except (ImportError, AttributeError) as error:
    raise ImportError(
        f"{__name__} uses private names of diffusers 0.43, and cannot use the installed "
        f"{importlib.metadata.version('diffusers')}: {error}. `pip install 'diffusers==0.43.*'` gives one that works"
    ) from error

__all__ = ["enable"]
