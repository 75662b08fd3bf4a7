"""A shorter way through the compiler for the largest Gluon kernels, which compute on scalars alone.

Gluon's inliner analyses the liveness of every value again at each level of calls, which under Triton 3.9 takes a fifth
of such a kernel's time to compile. MLIR's own does not. It may fold layouts, so it does not suit a kernel with tensors.
"""

from typing import Any

from triton._C.libtriton import ir, passes
from triton.experimental.gluon._runtime import GluonASTSource

from floorline.kernels.runtime import compat


class _InlinedSource(GluonASTSource):
    def parse_options(self) -> dict[str, Any]:
        return {"sanitize_overflow": False}  # dead code, unless Triton is debugging

    def make_ir(self, *arguments: Any) -> Any:
        module = super().make_ir(*arguments)
        manager = ir.pass_manager(module.context)
        passes.common.add_inliner(manager)
        passes.common.add_cse(manager)
        manager.run(module, "inline_early")
        return module


def inline_early(kernel: Any) -> None:
    """Have the calls in a kernel, which has yet to be launched, inlined before Gluon's passes see it."""

    def create_binder() -> Any:
        binder = kernel.create_binder()
        kernel.ASTSource = _InlinedSource
        return binder

    if compat.compiles_slowly() and not compat.interpreting():
        kernel.device_caches.default_factory = create_binder
