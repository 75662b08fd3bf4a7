"""Running the portable kernels on the CPU, for tests and for `bench` without a GPU. The ops never import this.

Triton's interpreter differs from the GPU in four ways that matter here, and is slow in one. This one place mends them.
"""

import os
import sys
from typing import Any

import numpy as np
import torch


def enable() -> None:
    """Must come before Triton is imported, because `@triton.jit` reads the setting."""
    if "triton" in sys.modules and os.environ.get("TRITON_INTERPRET") != "1":
        raise RuntimeError("the interpreter must be enabled before Triton is imported")
    os.environ["TRITON_INTERPRET"] = "1"
    import triton.language as tl
    from triton.runtime import interpreter

    if getattr(interpreter, "_mended", False):
        return
    interpreter._mended = True
    convert, dot, patch = (
        interpreter._convert_float,
        interpreter.InterpreterBuilder.create_dot,
        interpreter._patch_lang_tensor,
    )
    floats = {
        tl.float32: torch.float32,
        tl.float16: torch.float16,
        tl.bfloat16: torch.bfloat16,
        tl.float8e4nv: torch.float8_e4m3fn,
        tl.float8e5: torch.float8_e5m2,
    }

    def convert_float(data: np.ndarray, source: Any, target: Any, rounding: Any) -> np.ndarray:
        """Round to nearest even, where the interpreter truncates."""
        if source not in floats or target not in floats or getattr(rounding, "name", None) == "RTZ":
            return convert(data, source, target, rounding)
        values = torch.frombuffer(bytearray(data.tobytes()), dtype=floats[source]).float()
        if target.primitive_bitwidth == 8:  # the GPU saturates
            values = values.clamp(torch.finfo(floats[target]).min, torch.finfo(floats[target]).max)
        raw = values.to(floats[target]).view(torch.uint8).numpy()
        return raw.view(f"uint{target.primitive_bitwidth}").reshape(data.shape)

    def create_dot(builder: Any, a: Any, b: Any, *rest: Any) -> Any:
        """The interpreter multiplies the bit patterns of bf16 operands."""
        a, b = (builder.cast_impl(x, tl.float32) if x.dtype.scalar in (tl.bfloat16, tl.float16) else x for x in (a, b))
        return dot(builder, a, b, *rest)

    binary_op = interpreter.InterpreterBuilder.binary_op

    def typed_binary_op(*arguments: Any) -> Any:
        """The interpreter gives a comparison its operands' type, so a scalar one is no mask once it is broadcast."""
        result = binary_op(*arguments)
        return interpreter.TensorHandle(result.data, tl.int1) if result.data.dtype == np.bool_ else result

    def patch_tensor(tensor: Any, scope: Any) -> None:
        """A `range` with a run-time bound converts a one-element array to int, which NumPy 2.4 refuses."""
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    launch, patch_language, patched = interpreter.GridExecutor.__call__, interpreter._patch_lang, set[str]()

    def launch_afresh(*arguments: Any, **options: Any) -> Any:
        patched.clear()
        return launch(*arguments, **options)

    def patch_language_once(function: Any) -> Any:
        """The interpreter patches the whole language again on every call of a device function."""
        if function.__module__ in patched:
            return None
        patched.add(function.__module__)
        return patch_language(function)

    interpreter.GridExecutor.__call__ = launch_afresh
    interpreter._patch_lang = patch_language_once
    interpreter._convert_float = convert_float
    interpreter.InterpreterBuilder.create_dot = create_dot
    interpreter.InterpreterBuilder.binary_op = typed_binary_op
    interpreter._patch_lang_tensor = patch_tensor
