"""The SGLang plugin. `FLOORLINE_SGLANG=1 sglang serve ...` turns it on; docs/sglang.md says what it serves."""

import os

VARIABLE = "FLOORLINE_SGLANG"


def register() -> None:
    """Hook SGLang if the variable asks for it. SGLang calls this in each of its processes, through the entry point."""
    if (setting := os.environ.get(VARIABLE, "").strip().lower()) not in ("", "0"):
        from floorline.integrations.sglang.plugin import install

        install(setting)
