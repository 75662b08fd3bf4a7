"""`Int8Cache` in tiny random models, against transformers' own cache."""

import copy
import inspect
import io
import pickle
import runpy
import subprocess
import sys

import pytest
import torch
from support.kernels import DEVICE, kernel
from support.paths import ROOT, example

transformers = pytest.importorskip("transformers")

from support.tiny_models import CLOSE, SIZES, decode_calls, distance, generate, logits, tiny, token_ids  # noqa: E402

from floorline.integrations.transformers import Int8Cache  # noqa: E402

PHIMOE = {"num_local_experts": 2, "original_max_position_embeddings": 4096}
QWEN2_MOE = {
    "num_experts": 2,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 8,
    "shared_expert_intermediate_size": 8,
    "use_sliding_window": True,
}


def long_rope():
    """Return the options of a Phi-3 whose rotary frequencies change after 12 tokens."""
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8, "rope_theta": 1e4}
    return {"original_max_position_embeddings": 12, "max_position_embeddings": 64, "rope_parameters": rope}


def distance_from_uncached(model, done):
    """Compare each generated token's logits with those of its row alone, without padding or a cache."""
    got = torch.stack(done.logits, 1)
    wanted = [model(ids[ids != 0][None, :-1], use_cache=False).logits[0, -got.shape[1] :] for ids in done.sequences]
    return distance(got, torch.stack(wanted))


@pytest.mark.parametrize("padding", [(), (0, 7, 30)], ids=["unpadded", "left-padded"])
@pytest.mark.parametrize(
    ("kind", "more"),
    [
        ("llama", {}),
        ("llama", {"dtype": torch.float16}),
        ("mistral", {"sliding_window": 9}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 12, "max_window_layers": 1}),
        ("granite", {"attention_multiplier": 0.1}),
        ("llama", {"attn_implementation": "eager"}),
        ("llama", {"head_dim": 264, "initializer_range": 0.08}),
        ("gemma2", {"attn_logit_softcapping": 2.0}),
        ("diffllama", {"initializer_range": 0.1}),
    ],
)
def test_logits_follow_the_unquantised_cache(kind, more, padding):
    model, ids, ends = tiny(kind, **more), token_ids(3, 80, padding), [20, 21, 22, 45, 50, 63, 64, 65, 66, 80]
    wanted = logits(model, ids, ends, transformers.DynamicCache())
    assert 0 < distance(logits(model, ids, ends, Int8Cache(model, capacity=1)), wanted) < CLOSE


def test_the_comparison_would_notice_attention_to_padding():
    model, ids = tiny(), token_ids(1, 20, (1,))
    wanted = logits(model, ids, [20], transformers.DynamicCache())
    assert distance(model(ids).logits[0, 1:], wanted) > 2 * CLOSE


def test_the_kernels_serve_a_model():
    model, ids, ends = tiny(), token_ids(2, 24, (0, 5)), [20, 21, 24]
    wanted = logits(model, ids, ends, transformers.DynamicCache())
    with kernel(), decode_calls() as calls:
        assert distance(logits(model, ids, ends, Int8Cache(model)), wanted) < CLOSE
    assert calls.call_count == 4


@pytest.mark.parametrize("window", [8, 320])
@pytest.mark.parametrize(("kind", "more"), [("phimoe", PHIMOE), ("qwen2_moe", QWEN2_MOE)])
def test_a_window_that_only_the_mask_states_is_passed_in_mid_generation(kind, more, window):
    model = tiny(kind, sliding_window=window, initializer_range=0.1, **more)
    done = generate(model, token_ids(1, window - 3), Int8Cache(model), 8)
    assert distance_from_uncached(model, done) < CLOSE


def test_a_second_turn_after_one_row_ended_early_still_reads_the_codes():
    model, first = tiny(), token_ids(2, 12)
    stop, cache = generate(model, first, None, 1).sequences[0, -1].item(), Int8Cache(model)
    ids = torch.cat([generate(model, first, cache, 10, eos_token_id=stop).sequences, token_ids(2, 9)], 1)
    assert (ids == 0).sum(1).tolist() == [9, 0]
    with decode_calls() as calls:
        done = generate(model, ids, cache, 4)
    assert distance_from_uncached(model, done) < CLOSE and calls.call_count == 2 * 4


@pytest.mark.parametrize("window", [12, 320])
def test_a_window_slides_over_the_padding_of_a_second_turn(window):
    model, ids = tiny("mistral", sliding_window=window), token_ids(2, window + 16)
    ids[1, 4:9] = 0
    ends = [4, window - 2, *range(window - 1, window + 16)]
    wanted = logits(model, ids, ends, transformers.DynamicCache())
    assert distance(logits(model, ids, ends, Int8Cache(model)), wanted) < CLOSE


def test_a_second_turn_with_its_own_padding_then_a_crop_through_it():
    model, ids = tiny(), token_ids(2, 40, (4, 0))
    ids[1, 20:26] = 0
    results = []
    for cache in (transformers.DynamicCache(), Int8Cache(model)):
        first = logits(model, ids, [20, 30, 31], cache)
        cache.crop(-8)
        cache.batch_repeat_interleave(2)
        cache.batch_select_indices(torch.tensor([3, 0, 2]))
        results.append(torch.cat([first, logits(model, ids[[1, 0, 1]], [28, 29], cache)]))
    assert distance(*results) < CLOSE


@pytest.mark.parametrize(
    ("batch", "options"),
    [
        (2, {}),
        (2, {"num_beams": 3, "num_return_sequences": 3}),
        (2, {"do_sample": True, "num_return_sequences": 2}),
        (2, {"prefill_chunk_size": 11}),
        (1, {"prompt_lookup_num_tokens": 4}),
    ],
    ids=["greedy", "beams", "sampling", "chunked-prefill", "assisted"],
)
def test_generate_scores_its_own_tokens_as_the_plain_model_does(batch, options):
    model, prompt = tiny(), token_ids(batch, 30, (0, 6)[:batch]).repeat(1, 2 if batch == 1 else 1)
    if batch == 1:
        prompt = prompt % 5 + 1  # repeats, so that there is always something to look up and then reject
    cache = Int8Cache(model)
    done = generate(model, prompt, cache, 12, **options)
    got = torch.stack(done.logits, 1)
    if "num_beams" in options:
        got = got[done.beam_indices.long(), torch.arange(12)]
    assert cache.get_seq_length() == prompt.shape[1] + 11
    for row, ids in enumerate(done.sequences):
        assert distance(got[row], model(ids[ids != 0][None, :-1]).logits[0, -12:]) < CLOSE


@pytest.mark.parametrize("window", [9, 320])
def test_assisted_decoding_takes_tokens_back_past_a_window(window):
    model = tiny("mistral", sliding_window=window)
    done = generate(model, token_ids(1, window + 60) % 5 + 1, Int8Cache(model), 12, prompt_lookup_num_tokens=10)
    assert distance_from_uncached(model, done) < CLOSE


@pytest.mark.parametrize("window", [9, 320])
def test_a_crop_that_needs_tokens_outside_the_window_is_refused_and_loses_nothing(window):
    model = tiny("qwen2", use_sliding_window=True, sliding_window=window, max_window_layers=1)
    ids, cache = token_ids(1, window + 9), Int8Cache(model)
    logits(model, ids, [window + 8], cache)
    wanted = logits(model, ids, [window + 9], copy.deepcopy(cache))
    with pytest.raises(RuntimeError, match="activate_past_recording"):
        cache.crop(-1)
    assert torch.equal(logits(model, ids, [window + 9], cache), wanted)


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_making_one_changes_nothing_in_the_model(implementation):
    model, ids = tiny(attn_implementation=implementation), token_ids(2, 20, (0, 4))
    before, pickled = logits(model, ids, [18, 19, 20], transformers.DynamicCache()), pickle.dumps(model.config)
    registered = [*transformers.AttentionInterface()], [*vars(model)]
    logits(model, ids, [18, 19], Int8Cache(model))
    assert torch.equal(logits(model, ids, [18, 19, 20], transformers.DynamicCache()), before)
    assert (pickle.dumps(model.config), [*transformers.AttentionInterface()], [*vars(model)]) == (pickled, *registered)


def test_an_eager_model_gives_its_attentions_with_and_without_the_cache():
    model, ids = tiny(attn_implementation="eager"), token_ids(1, 12)
    wanted, cache = torch.stack(model(ids, output_attentions=True).attentions), Int8Cache(model)
    assert torch.equal(torch.stack(model(ids, output_attentions=True).attentions), wanted)
    model(ids[:, :11], cache=cache)
    got = torch.stack(model(ids[:, 11:], cache=cache, output_attentions=True).attentions)
    assert distance(got, wanted[..., 11:, :]) < CLOSE


@pytest.mark.parametrize("prompt", [10, 20], ids=["passed in mid-generation", "long prompt"])
@pytest.mark.parametrize("options", [{}, {"num_beams": 2}], ids=["greedy", "beams"])
def test_phi3_keeps_the_cache_when_it_changes_its_rotary_frequencies(prompt, options):
    model, ids = tiny("phi3", **long_rope()), token_ids(2, prompt, (0, 2))
    wanted = generate(model, ids, None, 6, **options)
    dictated = {"prefix_allowed_tokens_fn": lambda row, so_far: [wanted.sequences[row, len(so_far)].item()]}
    wanted = generate(model, ids, None, 6, **options, **dictated)
    done = generate(model, ids, cache := Int8Cache(model), 6, **options, **dictated)
    assert done.cache is cache and cache.get_seq_length() == prompt + 5
    assert distance(torch.stack(done.logits), torch.stack(wanted.logits)) < CLOSE
    assert type(generate(model, ids, transformers.DynamicCache(), 6).cache) is transformers.DynamicCache


@pytest.mark.parametrize("more", [{}, {"sliding_window": 9}], ids=["full", "window"])
def test_a_prefix_cached_or_copied_under_inference_mode_goes_on_outside_it(more):
    model, ids = tiny("mistral", **more), token_ids(2, 20, (0, 3))
    with torch.inference_mode():
        logits(model, ids, [12], cache := Int8Cache(model))
        copied = copy.deepcopy(cache)
    for each in (cache, copied):
        if not more:
            each.crop(-2)
        assert distance_from_uncached(model, generate(model, ids, each, 3)) < CLOSE


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_a_saved_prefix_goes_on_beside_a_fresh_model(implementation):
    model, ids, file = tiny(), token_ids(2, 20, (0, 3)), io.BytesIO()
    logits(model, ids, [12], cache := Int8Cache(model))
    torch.save(cache, file)
    file.seek(0)
    fresh = tiny(attn_implementation=implementation)
    with decode_calls() as calls:
        done = generate(fresh, ids, torch.load(file, weights_only=False), 3)
    assert distance_from_uncached(model, done) < CLOSE
    assert calls.call_count == (2 * 3 if implementation == "sdpa" else 0)


@pytest.mark.slow
def test_a_saved_prefix_goes_on_in_another_process(tmp_path):
    model, ids = tiny("phi3", **long_rope()), token_ids(1, 10)
    model(ids[:, :8], cache=(cache := Int8Cache(model)))
    torch.save((model, ids, cache), tmp_path / "saved")
    program = """import sys, torch
model, ids, cache = torch.load(sys.argv[1], weights_only=False)
print(model.generate(ids, cache=cache, max_new_tokens=6).tolist(), cache.get_seq_length())"""
    done = subprocess.run([sys.executable, "-c", program, tmp_path / "saved"], stdout=subprocess.PIPE, text=True)
    assert done.stdout == f"{model.generate(ids, cache=cache, max_new_tokens=6).tolist()} 15\n"


def test_a_compiled_model_generates():
    model = torch.compile(tiny(), backend="eager")
    assert distance_from_uncached(tiny(), generate(model, token_ids(1, 9), Int8Cache(model), 3)) < CLOSE


@pytest.mark.slow
@pytest.mark.parametrize(
    ("implementation", "options", "decoded"),
    [
        ("sdpa", {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1}, 5),
        ("eager", {"num_hidden_layers": 1}, 0),
    ],
)
def test_a_forward_pass_compiles_as_one_graph_that_serves_any_cache_and_length(implementation, options, decoded):
    model, ids = tiny("qwen2", attn_implementation=implementation, **options), token_ids(2, 80, (0, 3))
    torch.compiler.reset()
    compiled = torch.compile(model, backend="inductor" if DEVICE.type == "cuda" else "aot_eager", fullgraph=True)
    for stance in ("default", "fail_on_recompile"):
        logits(model, ids, [62], cache := Int8Cache(compiled, capacity=1))
        wanted = logits(model, ids, range(63, 68), copy.deepcopy(cache))
        with decode_calls() as calls, torch.compiler.set_stance(stance):
            assert distance(logits(compiled, ids, range(63, 68), cache), wanted) < CLOSE / 5
        assert calls.call_count == decoded and cache.get_seq_length() == 67


@pytest.mark.parametrize("method", ["lora", "prompt tuning"])
def test_a_peft_model_keeps_its_adapters_and_the_cache(method, monkeypatch):
    peft, phi3 = pytest.importorskip("peft"), transformers.Phi3ForCausalLM
    # As in a process that has made no cache yet.
    monkeypatch.setattr(phi3, "prepare_inputs_for_generation", inspect.unwrap(phi3.prepare_inputs_for_generation))
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    if method == "lora":
        config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["qkv_proj"], init_lora_weights=False)
    model, ids = peft.get_peft_model(tiny("phi3", **long_rope()), config).eval(), token_ids(2, 20, (0, 2))
    wanted = generate(model, ids, None, 2)
    done = generate(model, ids, cache := Int8Cache(torch.compile(model, backend="eager")), 2)
    assert done.cache is cache and distance(torch.stack(done.logits), torch.stack(wanted.logits)) < CLOSE


def test_prefix_tuning_is_refused():
    peft = pytest.importorskip("peft")
    with pytest.raises(NotImplementedError, match="prefix tuning"):
        Int8Cache(peft.get_peft_model(tiny(), peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)))


def test_a_forward_pass_may_record_gradients_but_none_flow_through_the_cache():
    model, ids = tiny(), token_ids(1, 30)
    with torch.enable_grad():
        got = logits(model, ids, [10, 11, 30], Int8Cache(model))
        assert distance(got, model(ids).logits[0]) < CLOSE
        with pytest.raises(RuntimeError, match="no gradient flows"):
            logits(model, ids, [10, 30], Int8Cache(model)).sum().backward()


def test_a_copy_or_a_reset_cache_is_as_good_as_new():
    model, ids = tiny(), token_ids(2, 20, (0, 4))
    cache = Int8Cache(model)
    logits(model, ids, [18], cache)
    other = copy.deepcopy(cache)
    assert torch.equal(logits(model, ids, [20], cache), logits(model, ids, [20], other))
    assert cache.nbytes == 2 * 2 * (2 * 32 * (256 + 2 * 4 + 2 * 72) + 12)
    cache.reset()
    assert torch.equal(logits(model, ids[:1], [5, 6], cache), logits(model, ids[:1], [5, 6], Int8Cache(model)))


@pytest.mark.parametrize(
    "mask",
    [
        [[0, 1, 1, 1, 1, 0], [1] * 6],
        [[0, 1, 0, 1, 1, 1], [1] * 6],
        [[0, 1, 1, 0, 1, 1], [1, 1, 0, 0, 1, 1]],
        [[[[False] + [True] * 5] * 2]] * 2,
        [[[[-1e9, 0.5, -1e9, 1.0, 0.0, -1.0]] * 2]] * 2,
    ],
    ids=["right padding", "a token hidden", "the newest hidden", "not causal", "additive"],
)
def test_a_mask_of_the_users_own_is_honoured_and_hides_nothing_for_good(mask):
    model, ids, mask = tiny(), token_ids(2, 7, (1, 0)), torch.tensor(mask, device=DEVICE)
    if mask.ndim == 2:
        ids[:, 5] *= mask[:, 5]
    results = []
    for cache in (transformers.DynamicCache(), Int8Cache(model)):
        logits(model, ids, [4], cache)
        masked = model(ids[:, 4:6], attention_mask=mask, cache=cache).logits.flatten(0, 1)
        results.append(torch.cat([masked, logits(model, ids, [7], cache)]))
    assert distance(*results) < CLOSE


@pytest.mark.parametrize(
    ("rows", "mask", "cause"),
    [
        (2, [[1] * 6] * 2, "an earlier mask hid as padding"),
        (2, [[[[True] * 6] * 2]] * 2, "an earlier mask hid as padding"),
        (2, [[[[0.0] * 6] * 2]] * 2, "an earlier mask hid as padding"),
        (1, [[0, 1, 1, 1, 1, 1]], "holds 2 sequences, got 1"),
    ],
)
def test_a_call_that_cannot_be_served_is_refused_and_loses_nothing(rows, mask, cause):
    model, ids = tiny(), token_ids(2, 6, (1, 0))
    cache = Int8Cache(model)
    logits(model, ids, [4], cache)
    wanted = logits(model, ids, [6], copy.deepcopy(cache))
    with pytest.raises(ValueError, match=cause):
        model(ids[:rows, 4:], attention_mask=torch.tensor(mask, device=DEVICE), cache=cache)
    assert torch.equal(logits(model, ids, [6], cache), wanted)


def test_a_forgotten_mask_is_refused():
    model, ids = tiny(), token_ids(2, 5, (1, 0))
    logits(model, ids, [4], cache := Int8Cache(model))
    with pytest.raises(ValueError, match="attention_mask: is missing"):
        model(ids[:, 4:], cache=cache)


@pytest.mark.parametrize(
    ("kind", "more", "cause"),
    [
        ("bart", {"is_encoder_decoder": False, "add_cross_attention": True, "d_model": 16}, "encoder-decoder"),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, "layers of type conv"),
        ("openai-gpt", {}, "does not take a cache"),
    ],
)
def test_a_model_that_cannot_be_served_is_refused(kind, more, cause):
    with pytest.raises(NotImplementedError, match=cause):
        Int8Cache(tiny(kind, **more))


def test_something_that_holds_no_model_is_refused():
    with pytest.raises(TypeError, match="model: must be a transformers model"):
        Int8Cache(torch.nn.Linear(1, 1))


def test_a_model_that_reads_an_images_keys_without_adding_to_them():
    config = transformers.MllamaTextConfig(**SIZES | {"bos_token_id": 1}, cross_attention_layers=[1])
    torch.manual_seed(0)
    model, ids = transformers.MllamaForCausalLM(config).to(DEVICE).eval(), token_ids(2, 9)
    model.model.layers[1].cross_attn_attn_gate.fill_(1)
    image, results = torch.randn(2, 5, 64, device=DEVICE), []
    for cache in (transformers.DynamicCache(config=config), Int8Cache(model)):
        model(ids[:, :7], cache=cache, cross_attention_states=image)
        results.append(logits(model, ids, [8, 9], cache))
    assert distance(*results) < CLOSE


def test_a_cache_left_half_written_says_so():
    def interrupt(*arguments):
        raise KeyboardInterrupt

    model = tiny()
    cache = Int8Cache(model)
    with model.model.layers[1].register_forward_pre_hook(interrupt), pytest.raises(KeyboardInterrupt):
        model(token_ids(1, 4), cache=cache)
    with pytest.raises(RuntimeError, match="stopped before its last layer"):
        model(token_ids(1, 4), cache=cache)


def test_the_quality_example_scores_what_the_model_scores():
    model, ids = tiny(), token_ids(1, 50)
    plain, int8, _, divergence = example("kv_quality").compare(model, model, Int8Cache(model), ids[0])
    wanted = torch.nn.functional.cross_entropy(model(ids).logits[0, 32:-1], ids[0, 33:], reduction="none")
    assert torch.allclose(plain.float(), wanted.cpu(), atol=1e-4)
    assert 0 < (int8 - plain).abs().max() < 0.2 and 0 < divergence.min() < divergence.max() < 0.01


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "outcome"),
    [("gemma4_text", "right"), ("gpt_oss", "right"), ("deepseek_v3", "refused")],
)
def test_a_sample_of_the_sweep_over_transformers_models(kind, outcome):
    found = runpy.run_path(str(ROOT / "tools" / "sweep_models.py"))["check"](kind)
    assert found[0] == outcome, found
