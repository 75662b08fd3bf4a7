"""Reading the outside test vectors."""

import json

from safetensors import safe_open

from support.kernels import DEVICE
from support.paths import shared


def golden_case(file, case):
    """(tensors by name, scalars). `X.table` and `X.index` become X; `Y.rows` and `Y.values` stay as they are."""
    with safe_open(shared(f"golden/{file}.safetensors"), framework="pt") as stored:
        keys = [key for key in stored.keys() if key.startswith(f"{case}.")]  # noqa: SIM118 (not a dict)
        tensors = {key.removeprefix(f"{case}."): stored.get_tensor(key).to(DEVICE) for key in keys}
        cases = json.loads(stored.metadata()["cases"])
    scalars = cases[case] if isinstance(cases, dict) else next(each for each in cases if each["name"] == case)
    for name in [key.removesuffix(".table") for key in tensors if key.endswith(".table")]:
        tensors[name] = tensors.pop(f"{name}.table")[tensors.pop(f"{name}.index").long()]
    return tensors, scalars
