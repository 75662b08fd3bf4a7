"""`enable` for diffusers, against the real library with tiny random models."""

import copy
import gc
import importlib
import sys
import weakref

import pytest
import torch
from support.kernels import DEVICE
from support.tiny_diffusion import TINY

pytest.importorskip("accelerate")
pytest.importorskip("diffusers")
import accelerate
import diffusers
from diffusers.models import attention_dispatch
from diffusers.models.attention_dispatch import dispatch_attention_fn
from diffusers.models.transformers.transformer_qwenimage21 import QwenImage21FlexAttnProcessor

from floorline import ops, step_ops
from floorline.bench.model import diffusion_peers
from floorline.bench.model.random_diffusion import build, steps
from floorline.integrations.diffusers import enable

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")
SERVED = {
    "flux": {"attention": 2},
    "wan": {"attention": 2},
    "ltx2": {"attention": 6},
    "qwen_image": {"attention": 1},
    "qwen_image21": {"block_causal_attention": 2},
    "decoder": {"neighborhood_attention_3d": 5},
}


def tiny(name, **changes):
    """Return a model whose attention is peaked and weighs in its result, so that a wrong mask shows."""
    model = build(TINY[name][0] | changes, None, DEVICE)
    for key, weight in model.named_parameters():
        if "norm_q" in key or "norm_added_q" in key:
            weight.uniform_(1.5, 2.5)
        elif "to_v.weight" in key or "add_v_proj.weight" in key:
            weight *= 4
    return model


def results(model, name, **shape):
    return torch.cat([step().flatten() for step in steps(model, TINY[name][1] | shape).values()]).float()


def error(got, exact):
    return ((got - exact).norm() / exact.norm()).item()


@pytest.mark.parametrize("name", [*[*TINY][:-1], pytest.param("decoder", marks=pytest.mark.slow)])
def test_a_model_is_as_close_to_fp32_as_stock_and_disable_restores_every_bit(name):
    model = tiny(name)
    stock = results(model, name)
    with enable(model) as handle:
        got = results(model, name)
    assert (handle.served, handle.declined) == (SERVED[name], {})
    assert torch.equal(results(model, name), stock)
    with enable(model.float()) as handle:
        exact = results(model, name)
    assert handle.declined == {"float32": sum(SERVED[name].values())} and not handle.served
    assert error(got, exact) < 1.25 * error(stock, exact)
    if "padding" in TINY[name][1]:
        assert error(results(model, name, padding=0), exact) > 2 * error(stock, exact)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["wan", "ltx2", "qwen_image21", "decoder"])
def test_compiled_code_gives_the_same_results_and_follows_enable_and_disable(name):
    """One model for each route. Qwen-Image 2.1's own `forward` has graph breaks, and the decoder has many blocks."""
    torch.compiler.reset()
    model, graphs = tiny(name), []

    def backend(graph, inputs):
        graphs.append("floorline" in graph.code)
        return graph

    with enable(model):
        eager = results(model, name)
    part = {"decoder": lambda: model.decoder.diff_blocks[0], "qwen_image21": lambda: model.transformer_blocks[0]}
    part.get(name, lambda: model)().compile(backend=backend, fullgraph=True)
    with enable(model) as handle:
        first, count = results(model, name), len(graphs)
        assert torch.equal(results(model, name), first) and len(graphs) == count
    assert graphs[-1] and not handle.declined
    assert error(first, eager) < 1e-2
    if name == "wan":
        results(model, name)
        assert graphs[count:] == [False]


def wan_pipeline():
    vae = diffusers.AutoencoderKLWan(base_dim=3, z_dim=16, dim_mult=[1, 1, 1, 1], num_res_blocks=1)
    transformer = build(TINY["wan"][0] | {"in_channels": 16}, None, torch.device("cpu"))
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    pipe = diffusers.WanPipeline(None, None, vae, scheduler, transformer)
    prompt = torch.randn(1, 7, 16, generator=torch.Generator().manual_seed(0))
    options = {"height": 32, "width": 32, "num_frames": 5, "guidance_scale": 1.0, "num_inference_steps": 2}
    return pipe, options | {"prompt_embeds": prompt.to(DEVICE), "output_type": "latent"}, {"attention": 4}


def decoder_pipeline():
    decoder = tiny("decoder").cpu()
    pipe = diffusers.LTX2VideoDiffusionDecodePipeline(decoder, diffusers.FlowMatchEulerDiscreteScheduler())
    latents = torch.randn(1, 8, 2, 1, 2, generator=torch.Generator().manual_seed(0)).bfloat16().to(DEVICE)
    return pipe, {"latents": latents, "output_type": "pt"}, SERVED["decoder"]


@pytest.mark.slow
@pytest.mark.parametrize("make", [wan_pipeline, decoder_pipeline])
def test_a_pipeline_runs_through_enable_however_it_is_offloaded(make):
    pipe, options, served = make()
    pipe.set_progress_bar_config(disable=True)

    def generate():
        return pipe(**options, generator=torch.Generator().manual_seed(0), return_dict=False)[0].float()

    def offload_each_layer(device):
        """This is `enable_sequential_cpu_offload`, which itself asks for "cpu:0" and then fails."""
        pipe.remove_all_hooks()
        for model in pipe.components.values():
            if isinstance(model, torch.nn.Module):
                accelerate.cpu_offload(model, device)

    pipe.to(DEVICE)
    stock = generate()
    with enable(pipe) as handle:
        for offload in (dict, pipe.enable_model_cpu_offload, offload_each_layer):
            offload(device=DEVICE)
            assert error(generate(), stock) < 2e-2
    assert (handle.served, handle.declined) == ({op: 3 * calls for op, calls in served.items()}, {})
    assert torch.equal(generate(), stock)


def test_the_decoder_builds_no_mask_and_its_tiles_are_served(monkeypatch):
    model = tiny("decoder")
    model.enable_tiling(32, 32, 80, 24, 24, 56)
    peer = diffusion_peers.with_neighborhood(copy.deepcopy(model), diffusion_peers.definition)
    module = sys.modules[type(model).__module__]
    monkeypatch.setattr(module, "_neighborhood_block_mask", None)

    def noise(shape, generator, device, dtype):  # the same for either dtype, which torch does not promise
        return torch.randn(shape, generator=generator).bfloat16().to(device, dtype)

    monkeypatch.setattr(module, "randn_tensor", noise)
    # Rounding alone moves one draw's error from 1.1% to 2.4%, so several are pooled where they are cheap.
    draws = torch.randn(8 if DEVICE.type == "cuda" else 1, 1, 8, 2, 1, 2, device=DEVICE, dtype=torch.bfloat16)

    def decode(decoder):
        videos = [decoder.decode(each.to(decoder.dtype), torch.Generator().manual_seed(0)).sample for each in draws]
        return torch.cat(videos).float()

    with enable(model) as handle:
        got = decode(model)
    stock, exact = decode(peer), decode(peer.float())
    assert handle.served["neighborhood_attention_3d"] > 5
    assert error(got, exact) < 1.25 * error(stock, exact) < 5e-2


@pytest.mark.parametrize(
    ("mask", "masked", "declined"),
    [
        ([1] * 7, 0, 0),
        ([0] * 7, 0, 0),
        ([1, 0] * 3 + [1], 2, 0),
        ([1.0, 0.0] * 3 + [1], 2, 0),
        ([1, 0.9999] * 3 + [1], 0, 2),
    ],
)
def test_an_ltx2_text_mask_is_dropped_or_padding_or_declined(mask, masked, declined, monkeypatch):
    model, calls, attention = tiny("ltx2"), [], ops.attention
    monkeypatch.setattr(ops, "attention", lambda *qkv, **more: calls.append(more) or attention(*qkv, **more))
    masks = dict.fromkeys(
        ["encoder_attention_mask", "audio_encoder_attention_mask"], torch.tensor([mask], device=DEVICE)
    )
    model.register_forward_pre_hook(lambda _, args, kwargs: (args, kwargs | masks), with_kwargs=True)
    stock = results(model, "ltx2")
    with enable(model) as handle:
        assert error(results(model, "ltx2"), stock) < 1e-2
    assert sum(call["key_valid"] is not None for call in calls) == masked
    assert handle.declined["a mask other than boolean padding"] == declined


@pytest.mark.parametrize(
    ("rope_type", "perturbed", "passes"), [("interleaved", [], 6), ("split", [], 6), ("split", [0], 4)]
)
def test_ltx2_rotates_in_one_pass_with_gates_unless_the_layer_is_perturbed(rope_type, perturbed, passes, monkeypatch):
    model = tiny("ltx2", rope_type=rope_type, gated_attn=True, audio_gated_attn=True, perturbed_attn=True)
    guidance, calls, row_rope = {"spatio_temporal_guidance_blocks": perturbed}, [], step_ops.row_rope
    monkeypatch.setattr(step_ops, "row_rope", lambda *args, **more: calls.append(more) or row_rope(*args, **more))
    model.register_forward_pre_hook(lambda _, args, kwargs: (args, kwargs | guidance), with_kwargs=True)
    stock = results(model, "ltx2")
    with enable(model):
        got = results(model, "ltx2")
    exact = results(model.float(), "ltx2")
    assert len(calls) == passes and error(got, exact) < 1.25 * error(stock, exact)


def test_the_flex_processor_of_qwen_image_21_is_displaced_and_put_back():
    model = tiny("qwen_image21")
    stock = results(model, "qwen_image21")
    model.set_attn_processor(flex := QwenImage21FlexAttnProcessor())
    with enable(model) as handle:
        assert error(results(model, "qwen_image21"), stock) < 1e-2
    assert handle.served == SERVED["qwen_image21"] and [*model.attn_processors.values()] == [flex]


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"scale": 0.5, "attn_mask": torch.arange(12).view(2, 6) % 5 > 0}, None),
        ({"attn_mask": torch.arange(6).view(1, 1, 1, 6) > 1}, None),
        ({"is_causal": True, "queries": 6}, None),
        ({"enable_gqa": True, "kv_heads": 2}, None),
        ({"is_causal": True}, "a causal mask that is not square"),
        ({"attn_mask": torch.arange(24).view(1, 4, 1, 6) % 5 > 0}, "a mask other than boolean padding"),
        ({"attn_mask": torch.arange(30).view(5, 6) % 4 > 0}, "a mask other than boolean padding"),
        ({"attn_mask": torch.arange(6.0).view(1, 1, 1, 6).bfloat16()}, "a mask other than boolean padding"),
        ({"dropout_p": 1.0}, "dropout"),
        ({"kv_heads": 1}, "broadcast heads"),
        ({"size": 512}, "a head size with no tuned kernel"),
        ({"attention_kwargs": {"softcap": 3.0}}, "softcap"),
    ],
)
def test_the_backend_serves_an_option_or_hands_it_to_the_stock_one(options, reason):
    model, options = tiny("wan"), {name: x.to(DEVICE) if torch.is_tensor(x) else x for name, x in options.items()}
    model.set_attention_backend("_native_math")
    size, like = options.pop("size", 64), {"dtype": torch.bfloat16, "device": DEVICE}
    q = torch.randn(2, options.pop("queries", 5), 4, size, **like)
    k, v = torch.randn(2, 2, 6, options.pop("kv_heads", 4), size, **like)
    processor = model.blocks[0].attn1.processor
    with enable(model) as handle:
        got = dispatch_attention_fn(q, k, v, **options, backend=processor._attention_backend)
    assert processor._attention_backend == "_native_math"
    assert (handle.served, handle.declined) == (({}, {reason: 1}) if reason else ({"attention": 1}, {}))
    wanted = dispatch_attention_fn(q, k, v, **options, backend="_native_math" if reason else "native")
    torch.testing.assert_close(got, wanted, atol=0 if reason else 3e-2, rtol=0)


@pytest.mark.parametrize("name", ["wan", "qwen_image21"])
def test_training_goes_to_the_stock_code(name):
    model = tiny(name)
    with enable(model) as handle, torch.enable_grad():
        results(model, name).sum().backward()
    assert {*handle.declined} == {"gradients"} and not handle.served
    assert all(weight.grad is not None for key, weight in model.named_parameters() if "to_q" in key)


def test_a_gradient_that_only_the_keys_need_goes_to_the_stock_code():
    model = tiny("ltx2").requires_grad_(False)
    weight = model.audio_proj_in.weight.requires_grad_()  # which reaches the video only as keys and values
    with enable(model), torch.enable_grad():
        results(model, "ltx2").sum().backward()
    assert weight.grad.any()


@pytest.mark.parametrize("name", ["wan", "qwen_image21"])
def test_only_the_enabled_model_changes_and_the_handle_does_not_keep_it_alive(name):
    model, other = tiny(name), tiny(name)
    earlier, handle = enable(model), enable(model)
    stock = results(other, name)
    assert not earlier.enabled and not handle.served
    copied, alive = copy.deepcopy(model), weakref.ref(next(model.parameters()))
    del model
    gc.collect()
    assert alive() is None
    handle.disable()
    assert torch.equal(results(copied, name), stock) and not handle.served


def test_what_cannot_be_enabled_is_named():
    with pytest.raises(TypeError, match="pipeline or model, got str"):
        enable("black-forest-labs/FLUX.1-dev")
    with pytest.raises(ValueError, match="Linear has no attention that floorline can take"):
        enable(torch.nn.Linear(2, 2))


def test_a_release_whose_private_names_have_moved_is_named(monkeypatch):
    monkeypatch.delattr(attention_dispatch._AttentionBackendRegistry, "_supported_arg_names")
    for module in [name for name in sys.modules if name.startswith("floorline.integrations.diffusers")]:
        monkeypatch.delitem(sys.modules, module)
    with pytest.raises(ImportError, match=r"private names of diffusers 0\.43.*_supported_arg_names"):
        importlib.import_module("floorline.integrations.diffusers")
