"""`enable`'s fast pass, through transformers' `generate`, `pipeline` and `forward`. On a GPU, steps are graphs."""

import contextlib
import copy
import gc
import inspect
import pickle
import random
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

transformers = pytest.importorskip("transformers")

from support.kernels import DEVICE  # noqa: E402
from support.tiny_models import FAMILIES, HEAD, SIZES, Judge, family, generate, token_ids  # noqa: E402
from tokenizers import Tokenizer, models, pre_tokenizers  # noqa: E402
from transformers import DynamicCache  # noqa: E402
from transformers.models.qwen3_5 import modeling_qwen3_5  # noqa: E402

from floorline import ops, step_ops  # noqa: E402
from floorline.integrations.transformers import Int8Cache, enable, stores  # noqa: E402
from floorline.integrations.transformers.experts import round_to_mxfp4  # noqa: E402

INT8_ALLOWED = 3  # times the stock model's error


@pytest.fixture(autouse=True)
def _without_fla(monkeypatch):
    """Have the stock Qwen3.5 take transformers' torch code. fla, if installed, autotunes for minutes on a GPU."""
    for name in ("torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule"):
        function = getattr(modeling_qwen3_5, name)
        if isinstance(function, torch.nn.Module):  # where the package `kernels` is installed
            function = inspect.getclosurevars(type(function).forward).nonlocals["func"]
        plain = inspect.unwrap(function)
        assert plain.__code__.co_name == name
        monkeypatch.setattr(modeling_qwen3_5, name, plain)


@pytest.fixture
def little_room(monkeypatch):
    """Have the buffers fill, and move, every few tokens."""
    monkeypatch.setattr(stores, "_SPARE_TOKENS", (3, 3))


@pytest.mark.parametrize("padding", [(), (0, 9, 4)])
@pytest.mark.parametrize("kind", FAMILIES)
def test_each_family_is_as_close_to_fp32_as_stock(kind, padding, little_room):
    model, prompt = family(kind), token_ids(3, 11, padding)
    judge, before = Judge(model), generate(model, prompt, None, 3)
    with enable(model) as handle:
        output = generate(model, prompt, None, 10, do_sample=True)
    judge.check_generated(output, prompt != 0)
    assert (handle.served["prefill"], handle.served["step"], handle.declined) == (1, 9, {})
    assert output.cache.get_seq_length() == 20
    assert all(map(torch.equal, generate(model, prompt, None, 3).logits, before.logits))
    assert not any("floorline" in name or name == "forward" for each in model.modules() for name in vars(each))


@pytest.mark.parametrize("kv_cache", [None, "int8"])
@pytest.mark.parametrize("kind", ["llama", "qwen2", "qwen3_5_text"])
def test_turns_with_padding_between_them_and_with_stock_code_too(kind, kv_cache):
    model, ids = family(kind), token_ids(2, 6, (0, 2))
    judge, cache = Judge(model), None
    for enabled in (True, True, False, True):
        handle = enable(model, kv_cache=kv_cache)
        if not enabled:
            handle.disable()
        output = generate(model, ids, cache, 4)
        judge.check_generated(output, ids != 0, INT8_ALLOWED if kv_cache else 1.5)
        assert (handle.served["step"], handle.declined) == (3 * enabled, {})
        ids, cache = torch.cat([output.sequences, token_ids(2, 3, (2, 0))], 1), output.cache
    assert isinstance(cache, Int8Cache) == bool(kv_cache)


@pytest.mark.parametrize(("kind", "more"), [("llama", {}), ("mistral", {"sliding_window": 320}), ("gpt_oss", {})])
def test_int8_steps_go_past_a_block_a_window_and_their_room(kind, more, little_room):
    model, prompt = family(kind, **more), token_ids(2, 380, (0, 70))
    judge = Judge(model)
    with enable(model, kv_cache="int8") as handle:
        output = generate(model, prompt, None, 8)
    judge.check_generated(output, prompt != 0, INT8_ALLOWED)
    assert (handle.served["step"], handle.declined, type(output.cache)) == (7, {}, Int8Cache)


@pytest.mark.parametrize("kind", ["llama", "mistral"])
@pytest.mark.parametrize("seed", range(2))
def test_forward_follows_whatever_is_done_to_its_cache(kind, seed):
    model, draw = family(kind), random.Random(seed)
    judge, handle = Judge(model), enable(model)
    ids, cache, length, found = token_ids(2, 60, (0, 3)), DynamicCache(), 0, []
    for count in (5, *draw.choices([1, 1, 1, 1, 3], k=14)):
        match draw.choice(["keep", "keep", "keep", "copy", "crop", "swap"]):
            case "copy":
                cache = pickle.loads(pickle.dumps(cache))
            case "crop" if length > 5:
                cache.crop(-1)
                length, found[-1] = length - 1, found[-1][:, :-1]
            case "swap" if length:
                cache.reorder_cache(torch.tensor([1, 0]))
                ids, found = ids.flip(0), [each.flip(0) for each in found]
        mask, length = (ids != 0)[:, : length + count], length + count
        positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -count:]
        with draw.choice([torch.inference_mode, torch.no_grad])():
            found.append(model(ids[:, length - count : length], mask, positions, cache).logits)
    judge.check(torch.cat(found, 1), ids[:, :length], mask)
    assert (handle.served["prefill"] + handle.served["step"], handle.declined) == (15, {})


class Tokens(transformers.generation.BaseStreamer):
    def __init__(self):
        self.put, self.ended = (seen := []).append, False
        self.seen = seen

    def end(self):
        self.ended = True


@pytest.mark.parametrize("kind", ["llama", "qwen3_5_text"])
@pytest.mark.parametrize("kv_cache", [None, "int8"])
def test_a_step_started_early_leaves_no_trace_when_generation_stops(kind, kv_cache):
    model, prompt, streamer, lengths = family(kind), token_ids(1, 6), Tokens(), []
    handle = enable(model, kv_cache=kv_cache)
    whole = generate(model, prompt, None, 8)

    def stop(ids, scores):
        lengths.append(ids.shape[1])
        return torch.full((1,), ids.shape[1] == 10, device=DEVICE)

    part = generate(model, prompt, None, 8, stopping_criteria=[stop], streamer=streamer)
    assert lengths == [7, 8, 9, 10] and part.cache.get_seq_length() == 9
    assert (
        streamer.ended and torch.cat([each.flatten() for each in streamer.seen]).tolist() == part.sequences[0].tolist()
    )
    rest = generate(model, part.sequences, part.cache, 4)
    torch.testing.assert_close(torch.stack(part.logits + rest.logits), torch.stack(whole.logits), rtol=0.02, atol=0.02)
    plain = model.generate(prompt, max_new_tokens=8, suppress_tokens=[0], stopping_criteria=[stop])
    assert torch.equal(plain, part.sequences) and not handle.declined


def test_rows_end_apart_and_sizes_change_between_calls():
    model = family("qwen3")
    judge, handle = Judge(model), enable(model)
    for batch, length in ((1, 1), (20, 5), (6, 17)):
        prompt = token_ids(batch, length)
        end = int(generate(model, prompt, None, 2).sequences[0, -1])
        output = generate(model, prompt, None, 5, eos_token_id=end, pad_token_id=1, prefill_chunk_size=4)
        judge.check_generated(output, prompt != 0)
        assert batch == 1 or output.sequences[0, -1] == 1
    assert not handle.declined


@pytest.mark.parametrize("kv_cache", [None, "int8"])
def test_embeddings_in_fp16_with_right_padding_and_a_second_model_call_for_guidance(kv_cache):
    model, prompt = family("llama", torch.float16), token_ids(2, 7, (0, 2)).flip(1)
    options = {"attention_mask": (prompt != 0).long(), "inputs_embeds": model.model.embed_tokens(prompt)}
    options |= {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    wanted = model.generate(**options).logits, generate(model, prompt[:1], None, 4, guidance_scale=1.5).logits
    with enable(model, kv_cache=kv_cache) as handle:
        got = model.generate(**options).logits, generate(model, prompt[:1], None, 4, guidance_scale=1.5).logits
    torch.testing.assert_close(got, wanted, rtol=0, atol=0.15 if kv_cache else 0.03)
    assert (handle.served["step"], handle.declined) == (9, {})


def test_an_int8_cache_that_a_failed_pass_left_uneven_is_refused():
    model, ids = family("llama"), token_ids(1, 4)
    enable(model)
    model(ids, cache=(cache := Int8Cache(model)))
    with mock.patch.object(step_ops, "gated", side_effect=MemoryError), pytest.raises(MemoryError):
        model(ids, cache=cache)
    with pytest.raises(RuntimeError, match="stopped before its last layer"):
        model(ids, cache=cache)


@pytest.mark.slow
def test_a_compiled_model_runs_the_stock_layers():
    model, ids = family("llama"), token_ids(1, 12)
    judge, handle = Judge(model), enable(compiled := torch.compile(model, backend="eager", fullgraph=True))
    judge.check(compiled(ids).logits, ids, ids != 0)
    assert handle.declined.pop("fast pass: torch.compile") == 1 and "prefill" not in handle.served
    assert (handle.served + handle.declined).total() == 2  # attention; a mask made in the graph is declined


def test_a_pipeline_with_padding_and_several_samples():
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(97)}, unk_token="w1"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", padding_side="left")
    model = family("llama")
    handle, pipe = enable(model), transformers.pipeline("text-generation", model, tokenizer=tokenizer, device=DEVICE)
    texts = pipe(
        ["w5 w6 w7", "w9"], batch_size=2, max_new_tokens=4, num_return_sequences=2, do_sample=True, suppress_tokens=[0]
    )
    assert [[each["generated_text"].count("w") for each in row] for row in texts] == [[7, 7], [5, 5]]
    assert (handle.served["step"], handle.declined) == (3, {})


@pytest.mark.parametrize("do_sample", [False, True])
def test_threads_generate_at_once(do_sample):
    model, prompts = family("llama"), [token_ids(2, 5 + i) for i in range(3)]
    judge, handle = Judge(model), enable(model)
    with ThreadPoolExecutor(3) as pool:
        outputs = list(pool.map(lambda prompt: generate(model, prompt, None, 8, do_sample=do_sample), prompts))
    for prompt, output in zip(prompts, outputs, strict=True):
        judge.check_generated(output, prompt != 0)
    assert not handle.declined


def hooked(model):
    model.model.layers[1].mlp.register_forward_hook(lambda module, inputs, output: -output)
    return model


def with_lora(model):
    peft = pytest.importorskip("peft")
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)).eval()


@pytest.mark.parametrize(
    ("change", "options", "reason"),
    [
        (hooked, {}, "hooks"),
        (with_lora, {}, "adapters"),
        (torch.nn.Module.float, {}, "not bf16"),
        (None, {"num_beams": 2}, "beam search"),
        (None, {"prompt_lookup_num_tokens": 2}, "assisted"),
        (None, {"output_hidden_states": True}, "output_hidden_states"),
        (None, {"use_cache": False}, "use_cache"),
        (None, {"cache_implementation": "static", "disable_compile": True}, "StaticCache"),
    ],
)
def test_what_the_fast_pass_cannot_serve_runs_the_stock_code(change, options, reason):
    model, prompt = family("llama"), token_ids(1, 6)
    handle = enable(model)
    generate(model, prompt, None, 3)
    model = change(model) if change else model
    got = generate(model, prompt, None, 3, **options)
    assert handle.served["step"] == 2 and any(reason in each for each in handle.declined)
    handle.disable()
    wanted = generate(model, prompt, None, 3, **options)
    torch.testing.assert_close(got.logits[0], wanted.logits[0], rtol=0.05, atol=0.1)


def test_a_hook_added_during_generation_is_called():
    model, calls = family("llama"), []
    handle = enable(model)

    def add_hook(ids, scores):
        if ids.shape[1] == 8:
            model.model.norm.register_forward_hook(lambda *arguments: calls.append(1))
        return scores

    generate(model, token_ids(1, 6), None, 6, logits_processor=[add_hook])
    assert (handle.served["step"], len(calls)) == (2, 3)


def test_gradients_flow_as_before():
    model, ids = family("llama"), token_ids(1, 6)
    with enable(model) as handle, torch.enable_grad():
        model(ids).logits.sum().backward()
    assert model.lm_head.weight.grad.any() and not handle.served
    assert handle.declined == {"fast pass: gradients": 1, "attention: gradients": 2}


def test_weights_may_change_between_steps():
    model, ids = family("llama"), token_ids(1, 8)
    enable(model)
    cache = model(ids[:, :4]).cache
    for position in (4, 5, 6):
        model(ids[:, position, None], cache=cache)
    model.lm_head.weight.data = torch.zeros_like(model.lm_head.weight)
    assert not model(ids[:, 7:], cache=cache).logits.any()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_other_models_are_not_affected(duplicate):
    model, ids = family("llama"), token_ids(2, 6, (0, 2))
    sibling = type(model)(model.config).to(DEVICE, torch.bfloat16)
    wanted = [each(ids, ids != 0).logits for each in (model, sibling)]
    handle = enable(model)
    twin = duplicate(model)
    model.lm_head.weight.zero_()
    assert all(
        torch.equal(each(ids, ids != 0).logits, logits) for each, logits in zip((twin, sibling), wanted, strict=True)
    )
    assert not handle.served and not handle.declined
    assert (second := enable(twin), twin(ids))[0].served["prefill"] == 1 and not second.declined


def test_neither_the_model_nor_a_cache_waits_for_the_garbage_collector():
    model = family("llama")
    handle = enable(model)
    gc.disable()
    try:
        keys = weakref.ref(generate(model, token_ids(1, 6), None, 4).cache.layers[0].keys)
        weight = weakref.ref(model.model.layers[0].self_attn.q_proj.weight)
        del model
        assert keys() is None and weight() is None
    finally:
        gc.enable()
    handle.disable()


def test_gpt_oss_holds_its_experts_once_and_gives_them_back(tmp_path):
    model, prompt = family("gpt_oss"), token_ids(2, 11, (0, 3))
    round_to_mxfp4(model)
    judge, before = Judge(model), copy.deepcopy(model.state_dict())
    size = model.get_memory_footprint()
    with enable(model) as handle:
        assert model.get_memory_footprint() < size
        judge.check_generated(generate(model, prompt, None, 5), prompt != 0)
        assert (handle.served["moe"], handle.declined) == (10, {})
        judge.check(
            model(prompt, prompt != 0, (prompt != 0).cumsum(1) - 1, use_cache=False).logits, prompt, prompt != 0
        )
        torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
        with pytest.raises(RuntimeError, match="disable"):
            model.load_state_dict(before)
    assert model.get_memory_footprint() == size
    assert torch.equal(model(prompt).logits, judge.stock(prompt).logits)


def test_gpt_oss_takes_its_experts_from_the_layout_of_the_hubs_kernel(monkeypatch):
    """That kernel is a copy of `triton_kernels`."""
    pytest.importorskip("triton_kernels.matmul_ogs")
    import triton_kernels
    from transformers.integrations import mxfp4

    monkeypatch.setattr(mxfp4, "triton_kernels_hub", triton_kernels, raising=False)
    monkeypatch.setattr(mxfp4, "on_device", lambda device: contextlib.nullcontext())
    monkeypatch.setattr(triton_kernels.tensor_details.layout, "cuda_capability_geq", lambda major: major <= 9)
    model, prompt = family("gpt_oss", intermediate_size=96), token_ids(2, 11, (0, 3))
    round_to_mxfp4(model)
    judge = Judge(model)
    for layer in model.model.layers:
        experts = mxfp4.Mxfp4GptOssExperts(model.config).to(DEVICE)
        for name in ("gate_up_proj", "down_proj"):
            getattr(experts, f"{name}_bias").copy_(getattr(layer.mlp.experts, f"{name}_bias"))
            packed = ops.quantize_weights_fp4(getattr(layer.mlp.experts, name).mT)
            mxfp4.swizzle_mxfp4_convertops(*packed, experts, name, DEVICE, triton_kernels)
        layer.mlp = mxfp4.Mxfp4GptOssMLP(layer.mlp.router, experts)
    before = experts.down_proj.storage
    with enable(model) as handle:
        judge.check_generated(generate(model, prompt, None, 3), prompt != 0)
        assert (handle.served["moe"], handle.declined, experts.down_proj) == (6, {}, None)
    assert layer.mlp.experts is experts and before.layout.name == "HOPPER_VALUE"
    assert torch.equal(experts.down_proj.storage.data, before.data)


def test_qwen3_5_with_its_vision_tower_is_served_on_text():
    text = SIZES | HEAD | FAMILIES["qwen3_5_text"]
    vision = {
        "depth": 1,
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_heads": 1,
        "out_hidden_size": text["hidden_size"],
    }
    config = transformers.Qwen3_5Config(text_config=text, vision_config=vision)
    model = transformers.Qwen3_5ForConditionalGeneration(config).to(DEVICE, torch.bfloat16).eval()
    judge, handle, prompt = Judge(model), enable(model), token_ids(2, 7, (0, 2))
    judge.check_generated(generate(model, prompt, None, 4), prompt != 0)
    assert (handle.served["step"], handle.declined) == (3, {})


def test_bad_arguments_are_named_and_change_nothing():
    with pytest.raises(TypeError, match="must be a transformers model"):
        enable(torch.nn.Linear(2, 2))
    model = family("llama")
    with pytest.raises(ValueError, match="kv_cache: must be None or 'int8'"):
        enable(model, kv_cache="fp8")
    assert model.config._attn_implementation == "sdpa"
