"""What our processors share. The stock rotations slice their input and copy it in fp32, and so take many passes."""

from typing import Any, ClassVar

from diffusers.models.normalization import RMSNorm
from torch import Tensor, nn

from floorline import step_ops
from floorline.integrations.diffusers.declining import unfit
from floorline.integrations.handle import Handle

Tables = tuple[Tensor, Tensor]  # cosines and sines


class Displacing:
    """Stands in for the processor `stock`. What diffusers sets on a processor is kept there, and outlasts this one."""

    DISPLACES: ClassVar[tuple[type, ...]]

    def __init__(self, handle: Handle, stock: Any) -> None:
        self.handle, self.stock = handle, stock

    def serves(self, op: str, reason: str | None) -> bool:
        """Count a call. A copy of the model keeps its processors after `disable()`, and they then serve nothing."""
        if self.handle.enabled and reason:
            self.handle.decline(reason)
        elif self.handle.enabled:
            self.handle.serve(op)
        return self.handle.enabled and not reason


class WithBackend(Displacing):
    @property
    def _attention_backend(self) -> Any:
        return self.stock._attention_backend

    @_attention_backend.setter
    def _attention_backend(self, backend: Any) -> None:
        self.stock._attention_backend = backend

    @property
    def _parallel_config(self) -> Any:
        return self.stock._parallel_config

    @_parallel_config.setter
    def _parallel_config(self, config: Any) -> None:
        self.stock._parallel_config = config

    def rotates(self, attn: Any, *inputs: Tensor) -> bool:
        """Return whether `rotate_rows` can stand in for the norms and rotation of a layer that has these inputs."""
        if not self.handle.enabled or self._parallel_config is not None or unfit(inputs, attn.parameters()):
            return False
        norms = (attn.norm_q, attn.norm_k)
        return all(_is_plain(norm, inputs[0]) for norm in norms) and attn.norm_q.eps == attn.norm_k.eps


def _is_plain(norm: Any, x: Tensor) -> bool:
    """Return whether a norm is an RMSNorm whose gain is at hand. Offloading may bring that only while it runs."""
    known = type(norm) in (nn.RMSNorm, RMSNorm) and getattr(norm, "bias", None) is None and norm.eps is not None
    return known and norm.weight is not None and norm.weight.device == x.device and norm.weight.element_size() > 1


def rotate(x: Tensor, norm: Any, turns: Tensor, starts: tuple[int, int] = (0, 0), scale: float = 1.0) -> Tensor:
    """Apply each head's `norm` and `axial_rope`. `x` is a grid, or [batch, tokens, heads, size]."""
    options = {"weight": norm.weight, "eps": norm.eps} if _is_plain(norm, x) else {}
    if not options:
        x = norm(x).to(x.dtype)
    grid = x.contiguous() if x.ndim == 6 else x.contiguous()[:, None, None]
    return step_ops.axial_rope(grid, turns, *starts, scale=scale, **options).view(x.shape)


def rotate_rows(xs: list[Tensor], norms: list[Any], tables: Tables, interleaved: bool = True) -> list[Tensor]:
    """Apply `row_rope` to one [batch, tokens, heads, size], or to two that share the tables."""
    cos, sin = (each.float() if each.element_size() > 4 else each for each in tables)
    cos, sin = (each if each.stride(3) == 1 else each.contiguous() for each in (cos, sin))
    more = {"k": xs[1], "k_weight": norms[1].weight} if xs[1:] else {}
    q, k = step_ops.row_rope(xs[0], norms[0].weight, cos, sin, **more, eps=norms[0].eps, interleaved=interleaved)
    return [q] if k is None else [q, k]
