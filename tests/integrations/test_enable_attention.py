"""`enable`'s attention, in models and calls that have no fast pass."""

import pytest
import torch

transformers = pytest.importorskip("transformers")

from support.kernels import DEVICE  # noqa: E402
from support.tiny_models import HEAD, SIZES, Judge, family, generate, token_ids  # noqa: E402

from floorline.integrations.transformers import Int8Cache, enable  # noqa: E402

MODELS = {
    "gemma2": {
        "sliding_window": 8,
        "attn_logit_softcapping": 1.0,
        "query_pre_attn_scalar": 4,
        "attn_implementation": "eager",
    },
    "gemma3_text": {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]},
    "olmo2": {},
}


@pytest.mark.parametrize("cache", [None, "static"])
@pytest.mark.parametrize("padding", [(), (0, 3)])
@pytest.mark.parametrize("kind", MODELS)
def test_windows_soft_caps_and_padding_are_honoured(kind, padding, cache):
    model, prompt = family(kind, **MODELS[kind]), token_ids(2, 10, padding)
    judge, handle = Judge(model), enable(model)
    output = generate(model, prompt, None, 4, cache_implementation=cache, disable_compile=True)
    judge.check_generated(output, prompt != 0)
    assert (handle.served, handle.declined) == ({"attention": 2, "gqa_decode": 6}, {})


def test_sinks_and_holes_in_the_mask_are_honoured():
    model, prompt = family("gpt_oss"), token_ids(2, 12)
    prompt[0, 5:8] = 0
    judge, handle = Judge(model), enable(model)
    judge.check_generated(generate(model, prompt, None, 3, output_hidden_states=True), prompt != 0)
    assert (handle.served, handle.declined) == (
        {"attention": 4, "gqa_decode": 2},
        {"fast pass: output_hidden_states": 3},
    )


def test_an_encoder_with_right_padding():
    torch.manual_seed(0)
    sizes = SIZES | HEAD | {"num_attention_heads": 2}
    model = transformers.BertModel(transformers.BertConfig(**sizes)).to(DEVICE, torch.bfloat16).eval()
    ids = token_ids(2, 9, (0, 4)).flip(1)
    wanted = model(ids, attention_mask=ids != 0).last_hidden_state
    with enable(model) as handle:
        torch.testing.assert_close(model(ids, attention_mask=ids != 0).last_hidden_state, wanted, rtol=0.05, atol=0.05)
    assert (handle.served, handle.declined) == ({"attention": 2}, {})


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"attention_mask": torch.ones(1, 1, 6, 6, dtype=torch.bool, device=DEVICE)}, "mask"),
        ({"position_ids": torch.tensor([[0, 1, 2, 0, 1, 2]], device=DEVICE), "use_cache": False}, "mask"),
        ({"output_attentions": True}, "output_attentions"),
    ],
)
@pytest.mark.parametrize("stock", ["sdpa", "eager"])
def test_a_declined_call_gives_the_stock_bits(stock, options, reason):
    model, ids = family("olmo2", attn_implementation=stock), token_ids(1, 6)
    wanted = model(ids, **options)
    with enable(model) as handle:
        got = model(ids, **options)
    assert torch.equal(got.logits, wanted.logits) and len(got.attentions or ()) == len(wanted.attentions or ())
    assert not handle.served and [reason in each for each in handle.declined.elements()] == [True, True]


def test_any_model_can_have_the_int8_cache():
    model, prompt = family("olmo2"), token_ids(2, 6, (0, 2))
    judge, _ = Judge(model), enable(model, kv_cache="int8")
    judge.check_generated(output := generate(model, prompt, None, 3), prompt != 0, 3)
    assert type(output.cache) is Int8Cache


@pytest.mark.slow
def test_a_step_over_a_static_cache_compiles_once_as_one_graph():
    model, prompt, graphs = family("llama"), token_ids(2, 9, (0, 2)), []
    judge, handle = Judge(model), enable(model)
    config = transformers.CompileConfig(
        fullgraph=True, mode=None, backend=lambda graph, inputs: graphs.append(graph) or graph
    )
    config._compile_all_devices = True
    judge.check_generated(
        generate(model, prompt, None, 5, cache_implementation="static", compile_config=config), prompt != 0
    )
    assert len(graphs) == 1 and handle.served == {"attention": 2, "gqa_decode": 2}


@pytest.mark.slow
def test_continuous_batching_runs_the_stock_code():
    model, prompts = family("llama"), [[5, 6, 7], [8]]
    options = {
        "generation_config": transformers.GenerationConfig(max_new_tokens=3, eos_token_id=-1),
        "continuous_batching_config": transformers.ContinuousBatchingConfig(
            num_blocks=4, max_batch_tokens=16, auto_switch_to_flash=False
        ),
        "progress_bar": False,
    }
    wanted = [each.generated_tokens for each in model.generate_batch(prompts, **options).values()]
    with enable(model) as handle:
        assert [each.generated_tokens for each in model.generate_batch(prompts, **options).values()] == wanted
    assert len(wanted[0]) == 3 and not handle.served and handle.declined["attention: continuous batching"] == 1
