"""What the kernel tests share."""

import torch

from floorline import ops
from floorline.kernels import registry
from floorline.kernels.case_types import build_inputs
from floorline.kernels.runtime.overrides import override
from floorline.kernels.spec_types import Tolerance
from floorline.measure.compare import compare

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
STATISTIC = Tolerance(element=1e-3, row=1e-3)
BUILTINS = {builtin.name: builtin for builtin in registry.builtins()}
DEFINITIONS = BUILTINS | {builtin.name: builtin for builtin in registry.models()}


def generator(seed=0, device=DEVICE):
    return torch.Generator(device).manual_seed(seed)


def inputs_of(definition, seed=0, device=DEVICE, **axes):
    return build_inputs(DEFINITIONS[definition], axes, generator(seed, device))


def scores_of_any_size(rows, keys, size, dtype, scale=1.0, gain=1.0):
    """Return q [rows, size], and k and v [keys, size], whose scaled scores are exact and reach from 1 to 2^122.

    Each row has a size and a sign of its own. The keys take four values, up to `gain`, so many scores are equal. The
    first third lacks the least and the greatest, so that every row's maximum rises.
    """
    source = {"generator": generator(), "device": DEVICE}
    q, k = (torch.zeros(count, size, dtype=dtype, device=DEVICE) for count in (rows, keys))
    exponents = torch.cat([torch.linspace(0, 40, rows - rows // 4), torch.linspace(41, 122, rows // 4)]).to(DEVICE)
    sizes = (exponents.double().exp2() / (scale * gain)).clamp(max=torch.finfo(dtype).max)
    q[:, 0] = sizes[torch.randperm(rows, **source)] * torch.randn(rows, **source).sign()
    levels = torch.randint(1, 5, (keys,), **source)
    levels[: keys // 3].clamp_(2, 3)
    k[:, 0] = levels * gain / 4
    return q, k, torch.randn(keys, size, **source).to(dtype)


def as_tuple(result):
    return result if isinstance(result, tuple) else (result,)


def kernel(plan=None):
    """Run a kernel, not the reference: the GPU's own choice, or the portable one in the interpreter."""
    return override(plan=plan) if plan or DEVICE.type == "cuda" else ops.use("triton")


def faults(definition, actual, expected):
    """Compare every output, in order, by the definition's tolerances.

    An output that the definition lacks is held to STATISTIC if it is a log-sum-exp or scale in fp32, and else to the
    first output's tolerance.
    """
    tolerances, found = [*DEFINITIONS[definition].signature.tolerances.values()], []
    for i, (got, wanted) in enumerate(zip(as_tuple(actual), as_tuple(expected), strict=True)):
        assert got.shape == wanted.shape
        unlisted = STATISTIC if got.dtype == torch.float32 and tolerances[0].element else tolerances[0]
        found.append(compare(got, wanted.to(got.device), tolerances[i] if i < len(tolerances) else unlisted).fault)
    return [fault for fault in found if fault]


def wild(tensor):
    """A value of this dtype that spoils any result."""
    if tensor.dtype == torch.bool:
        return True
    return float("nan") if tensor.is_floating_point() else torch.iinfo(tensor.dtype).max


def fenced(tensor, fill=None, gap=16):
    """A copy in the middle of a larger buffer of NaN (or a wild index), with `gap` elements between its rows.

    Returns the view, and a function that says whether everything around it is untouched.
    """
    fill = fill if fill is not None else wild(tensor)
    rows, width = (1, len(tensor)) if tensor.ndim == 1 else (len(tensor), tensor[0].numel())
    buffer = torch.full((rows + 2, -(-width // 16) * 16 + gap), fill, dtype=tensor.dtype, device=tensor.device)
    inner = buffer[1:-1, :width]
    view = inner[0] if tensor.ndim == 1 else inner.unflatten(1, tensor.shape[1:])
    if tensor.ndim == 2:  # `unflatten` would take the gap out of a lone row's stride
        view = inner
    view.copy_(tensor)

    def intact():
        around = buffer.clone()
        around[1:-1, :width] = fill
        return bool(around.isnan().all() if fill != fill else (around == fill).all())

    return view, intact
