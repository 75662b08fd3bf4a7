"""`enable`, which gives each attention layer of a pipeline the route that suits it."""

import weakref
from typing import Any

from torch import nn

from floorline.integrations.diffusers import backend, ltx2, ltx2_decoder, ltx2_masks, qwen_image21, wan
from floorline.integrations.diffusers.processors import Displacing
from floorline.integrations.handle import Handle

_WITH_THEIR_OWN_OP = (ltx2_decoder.Processor, qwen_image21.Processor)
_PROCESSORS = (*_WITH_THEIR_OWN_OP, ltx2.Processor, wan.Processor)
_HANDLES: weakref.WeakKeyDictionary[nn.Module, Handle] = weakref.WeakKeyDictionary()  # by attention layer


def _modules(target: Any) -> list[nn.Module]:
    if isinstance(target, nn.Module):
        return list(target.modules())
    if not isinstance(components := getattr(target, "components", None), dict):
        raise TypeError(f"pipeline: must be a diffusers pipeline or model, got {type(target).__name__}")
    return list(nn.ModuleList(each for each in components.values() if isinstance(each, nn.Module)).modules())


def enable(pipeline: Any) -> Handle:
    """Run the attention of a diffusers pipeline, or of one model, on floorline's kernels, until `disable()`.

    Flux, Wan, LTX-2.x, Qwen-Image and other models that use diffusers' attention backends get `attention`, Qwen-Image
    2.1 `block_causal_attention`, and the LTX-2.5 decoder `neighborhood_attention_3d`. A call that cannot be served
    goes to the backend or processor that the layer had. The handle counts both kinds, and prints why.

    Other pipelines are not affected, unless they share a model with this one. It may be compiled or offloaded, before
    or after. Enabling it again first disables the earlier handle.
    """
    modules = _modules(pipeline)
    layers = [module for module in modules if getattr(module, "processor", None) is not None]
    for layer in layers:
        if earlier := _HANDLES.pop(layer, None):
            earlier.disable()

    handle, routed = Handle(), []
    backends = backend.Backends(handle)
    for layer in layers:
        stock = layer.processor.stock if isinstance(layer.processor, Displacing) else layer.processor
        kind = next((each for each in _PROCESSORS if type(stock) in each.DISPLACES), None)
        if kind:
            handle.patch(layer, "processor", kind(handle, stock))
        if kind in _WITH_THEIR_OWN_OP or backends.serve(stock):
            routed.append(layer)
    if not routed:
        raise ValueError(
            f"pipeline: {type(pipeline).__name__} has no attention that floorline can take. Its layers must use "
            "diffusers' attention backends, which those of UNets and of older transformers do not"
        )
    for module in modules:
        ltx2_masks.serve(module, handle)
    _HANDLES.update(dict.fromkeys(routed, handle))
    return handle
