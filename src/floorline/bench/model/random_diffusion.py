"""diffusers' video and image models with random weights, and the arguments that their pipelines give one step."""

import copy
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import diffusers
import torch
from diffusers.models.transformers.transformer_qwenimage21 import QwenImage21KVCache
from torch import Tensor

from floorline.errors import InputError

Shape = dict[str, int]
Steps = dict[str, Callable[[], Tensor]]  # by name, in an order in which they can run
DECODER = "LTX2VideoDiffusionDecoderModel"


class Draw:
    """Random inputs for a model. They are values of bf16, so that its fp32 copy gets the same ones."""

    def __init__(self, model: Any) -> None:
        self.weight, self.generator = next(model.parameters()), torch.Generator().manual_seed(0)

    def __call__(self, *sizes: int) -> Tensor:
        return torch.randn(sizes, generator=self.generator).bfloat16().to(self.weight)

    def full(self, value: float, *sizes: int) -> Tensor:
        return self.weight.new_full(sizes, value)

    def prompt_mask(self, n: Shape) -> Tensor:
        """Hide the last `padding` tokens of the prompt, if the shape has that axis."""
        return (torch.arange(n["text"], device=self.weight.device) < n["text"] - n.get("padding", 0)).long()[None]


def _step(model: Any, **arguments: Any) -> Callable[[], Tensor]:
    return lambda: model(**arguments, return_dict=False)[0]


def _flux(model: Any, n: Shape, draw: Draw) -> Steps:
    config, rows, columns = model.config, n["height"] // 16, n["width"] // 16
    step = _step(
        model,
        hidden_states=draw(1, rows * columns, config.in_channels),
        encoder_hidden_states=draw(1, n["text"], config.joint_attention_dim),
        pooled_projections=draw(1, config.pooled_projection_dim),
        timestep=draw.full(0.5, 1),
        img_ids=torch.cartesian_prod(*map(torch.arange, (1, rows, columns))).to(draw.weight),
        txt_ids=draw.full(0, n["text"], 3),
        guidance=draw.full(0.25, 1) if config.guidance_embeds else None,
    )
    return {"step": step}


def _wan(model: Any, n: Shape, draw: Draw) -> Steps:
    config = model.config
    step = _step(
        model,
        hidden_states=draw(1, config.in_channels, (n["frames"] + 3) // 4, n["height"] // 8, n["width"] // 8),
        timestep=draw.full(500, 1),
        encoder_hidden_states=draw(1, n["text"], config.text_dim),
        encoder_hidden_states_image=draw(1, 257, config.image_dim) if config.image_dim else None,
    )
    return {"step": lambda: step().movedim(1, -1)}


def _ltx2(model: Any, n: Shape, draw: Draw) -> Steps:
    config, sounds = model.config, max(1, round(25 * n["frames"] / 24))
    grid = {"num_frames": (n["frames"] + 7) // 8, "height": n["height"] // 32, "width": n["width"] // 32}
    widths = (config.cross_attention_dim, config.audio_cross_attention_dim)
    video, audio = (config.caption_channels if config.use_prompt_embeddings else width for width in widths)
    mask = draw.prompt_mask(n) if "padding" in n else None
    step = _step(
        model,
        hidden_states=draw(1, grid["num_frames"] * grid["height"] * grid["width"], config.in_channels),
        audio_hidden_states=draw(1, sounds, config.audio_in_channels),
        encoder_hidden_states=draw(1, n["text"], video),
        audio_encoder_hidden_states=draw(1, n["text"], audio),
        timestep=draw.full(500, 1),
        sigma=draw.full(500, 1),
        encoder_attention_mask=mask,
        audio_encoder_attention_mask=mask,
        audio_num_frames=sounds,
        **grid,
    )
    return {"step": step}


def _qwen_image(model: Any, n: Shape, draw: Draw) -> Steps:
    config, rows, columns = model.config, n["height"] // 16, n["width"] // 16
    step = _step(
        model,
        hidden_states=draw(1, rows * columns, config.in_channels),
        encoder_hidden_states=draw(1, n["text"], config.joint_attention_dim),
        encoder_hidden_states_mask=draw.prompt_mask(n) if n.get("padding") else None,
        timestep=draw.full(0.5, 1),
        img_shapes=[[(1, rows, columns)]],
    )
    return {"step": step}


def _qwen_image21(model: Any, n: Shape, draw: Draw) -> Steps:
    """The text comes first, then any `references` of the target's size, with a slot of the prompt for each 2 x 2."""
    config, rows, columns = model.config, n["height"] // 32 * 2, n["width"] // 32 * 2
    slots, images = rows * columns // 4, n.get("references", 0) + 1
    is_image = torch.arange(n["text"] + images * slots, device=draw.weight.device)[None] >= n["text"]
    mask = torch.nn.functional.pad(draw.prompt_mask(n), (0, (images - 1) * slots), value=1)
    arguments = {
        "hidden_states": draw(1, images * rows * columns, config.in_channels),
        "encoder_hidden_states": draw(1, mask.shape[1], config.context_in_dim),
        "encoder_hidden_states_mask": mask if n.get("padding") else None,
        "timestep": draw.full(0.5, 1),
        "img_shapes": [[(1, rows, columns)] * images],
        "img_mask": is_image,
    }
    if not config.causal_condition:
        return {"step": _step(model, **arguments)}
    cache = QwenImage21KVCache(config.num_layers)
    modes = {"first step": "extract", "cached step": "cached"}
    return {name: _step(model, **arguments, kv_cache=cache, kv_cache_mode=mode) for name, mode in modes.items()}


def _decoder(model: Any, n: Shape, draw: Draw) -> Steps:
    """Decode without tiles. The noise is drawn here, since the model's own would differ between dtypes."""
    decoder, time, space = model.decoder, model.temporal_compression_ratio, model.spatial_compression_ratio
    frames, rows, columns = (n["frames"] + time - 1) // time, n["height"] // space, n["width"] // space
    latents = draw(1, model.config.latent_channels, frames, rows, columns)
    noise = draw(1, decoder.out_channels, 1, rows * space, columns * space)
    noise = torch.cat([noise.roll(frame, -1) for frame in range((frames - 1) * time + 1)], 2)

    def decode() -> Tensor:
        context = decoder.forward_stage_4(decoder.forward_stages_1_to_3(latents))
        return decoder.denoise(context, noise, decoder.default_num_inference_steps).flatten(3)

    return {"decode": decode}


class Family(NamedTuple):
    steps: Callable[[Any, Shape, Draw], Steps]
    shape: Shape  # in pixels, frames and tokens of text
    checked: Shape  # the most of each axis in the check
    extras: Shape  # what else the check has


_IMAGE, _SMALL = {"height": 1024, "width": 1024}, {"height": 256, "width": 256}
_CLIP = {"frames": 121, "height": 544, "width": 960}
FAMILIES = {
    "FluxTransformer2DModel": Family(_flux, _IMAGE | {"text": 512}, _SMALL, {}),
    "WanTransformer3DModel": Family(
        _wan, {"frames": 81, "height": 480, "width": 832, "text": 512}, _SMALL | {"frames": 9}, {}
    ),
    "LTX2VideoTransformer3DModel": Family(_ltx2, _CLIP | {"text": 1024}, _SMALL | {"frames": 49}, {"padding": 3}),
    "QwenImageTransformer2DModel": Family(_qwen_image, _IMAGE | {"text": 77}, _SMALL, {"padding": 3}),
    "QwenImage21Transformer2DModel": Family(
        _qwen_image21, _IMAGE | {"text": 77}, _SMALL, {"padding": 3, "references": 1}
    ),
    DECODER: Family(_decoder, _CLIP, {"frames": 17, "height": 224, "width": 224}, {}),
}


def steps(model: Any, shape: Shape) -> Steps:
    return FAMILIES[type(model).__name__].steps(model, shape, Draw(model))


def _cut(config: dict[str, Any], layers: int) -> dict[str, Any]:
    """Keep at most that many blocks of each kind."""
    if "decoder_stage_depths" in config:
        return {"decoder_stage_depths": [min(depth, layers) for depth in config["decoder_stage_depths"]]}
    return {name: min(config[name], layers) for name in ("num_layers", "num_single_layers") if name in config}


def require_known(stored: dict[str, Any]) -> None:
    if not isinstance(name := stored["_class_name"], str) or name not in FAMILIES:
        raise InputError(f"--model: {name!r} has no benchmark; these do: {', '.join(FAMILIES)}")
    if stored.get("quantization_config"):
        raise InputError("--model: its weights are quantised, and only bf16 is served")


def build(stored: dict[str, Any], layers: int | None, device: torch.device) -> Any:
    """Build a config's model in bf16. What the config leaves out is diffusers' default."""
    kind, default = getattr(diffusers, stored["_class_name"]), torch.get_default_dtype()
    try:
        config = {key: value for key, value in stored.items() if not key.startswith("_")}
        defaults = {key: each.default for key, each in inspect.signature(kind.__init__).parameters.items()}
        config |= _cut(defaults | config, layers) if layers else {}
        torch.manual_seed(0)
        torch.set_default_dtype(torch.bfloat16)
        with device:
            return kind.from_config(config).eval()
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # diffusers has errors of many types for a bad field
        raise InputError(f"--model: diffusers cannot build it: {str(error).partition(chr(10))[0][:300]}") from None
    finally:
        torch.set_default_dtype(default)


def twin(model: Any) -> Any:
    """Copy a model's modules and processors, and share its tensors."""
    return copy.deepcopy(model, {id(each): each for each in (*model.parameters(), *model.buffers())})
