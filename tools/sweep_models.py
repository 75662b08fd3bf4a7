"""Check that `Int8Cache` serves each of transformers' causal language models rightly, or refuses it in time.

    python tools/sweep_models.py [--enable] [MODEL_TYPE ...]

Each model is built tiny, with random weights, and generates past its sliding window. It is right if it keeps the
cache and gives the logits that it gives with its default cache, for the same tokens. Any other outcome than that or a
refusal before the first token gives exit status 1. A model that is too large to shrink, or that does not generate
with its default cache at these sizes, is listed as untested.

With --enable it checks `enable` instead, in bf16: the logits must be the stock model's, whether the calls were all
served, or partly, or all declined.
"""

import argparse
import collections
import itertools
import sys
import warnings
from typing import Any, NamedTuple

import huggingface_hub.constants
import torch
import transformers
from torch import Tensor
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from floorline.integrations.transformers import Int8Cache, enable

CLOSE = 0.05  # of the logits' norm
MAX_PARAMETERS = 30e6
NEW_TOKENS, LAYERS, VOCABULARY = 6, 4, 128
# Every expert serves every token, so that rounding cannot change which ones do.
SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input",
    64: "hidden_size d_model n_embd embedding_size word_embed_proj_dim",
    32: "intermediate_size ffn_dim ffn_hidden_size decoder_ffn_dim encoder_ffn_dim n_inner dff moe_intermediate_size "
    "shared_expert_intermediate_size shared_intermediate_size intermediate_size_mlp expert_ffn_hidden_size "
    "dense_intermediate_size q_lora_rank",
    16: "head_dim global_head_dim kv_channels kv_lora_rank v_head_dim hidden_size_per_layer_input",
    8: "rotary_dim qk_rope_head_dim qk_nope_head_dim",
    LAYERS: "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers "
    "num_attention_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads",
    2: "num_key_value_heads num_experts num_local_experts n_routed_experts moe_num_experts num_experts_per_tok moe_k "
    "moe_topk max_window_layers num_kv_shared_layers",
    1: "n_group topk_group first_k_dense_replace",
    512: "max_position_embeddings n_positions max_target_positions",
}
WINDOWS = ("sliding_window", "window_size", "attention_chunk_size", "attention_window_size")
# What a model needs besides, to be consistent at these sizes.
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 2, 4]}
_INDEXER = {
    "indexer_n_heads": 2,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 16,
    "indexer_budget": 8,
    "indexer_compress_ratio": 4,
}
EXTRA: dict[str, dict[str, Any]] = {
    "cohere_compass_text": {"rope_parameters": {"full_attention": _MROPE}},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8},
        "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 32, "moe_num_experts": 2, "moe_top_k": 2},
    },
    "dory": {"n_input_layers": 1, "n_output_layers": 1, "layer_types": None},
    "dots1": {"n_shared_experts": 1},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "phimoe": {"router_jitter_noise": 10.0},  # with less, its router drops an expert at a threshold
    "qwen4_exp_text": _INDEXER,
    "reformer": {"axial_pos_embds_dim": [32, 32]},
    "xlm": {"emb_dim": 64, "causal": True, "mask_token_id": 3},
    "xmod": {"default_language": "en_XX"},
}


class Case(NamedTuple):
    window: int
    prompt: int
    padding: int  # on the left of the second row


# A window in 16 bits; one in INT8, which the first turn passes; and one whose first blocks are gone by then.
CASES = (Case(8, 5, 0), Case(8, 12, 3), Case(320, 317, 0), Case(320, 400, 90))


def _tiny_options(default: transformers.PreTrainedConfig, window: int) -> dict[str, Any]:
    given = default.to_dict()
    options: dict[str, Any] = {name: size for size, names in SIZES.items() for name in names.split() if name in given}
    options |= {name: window for name in WINDOWS if name in given}
    wanted: dict[str, Any] = {"use_sliding_window": True, "is_decoder": True, "is_encoder_decoder": False}
    wanted |= {
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "decoder_start_token_id": 1,
        "forced_eos_token_id": None,
    }
    options |= {name: value for name, value in wanted.items() if name in given}
    if kinds := list(dict.fromkeys(given.get("layer_types") or ())):
        options["layer_types"] = (kinds * LAYERS)[:LAYERS]
        if "use_sliding_window" in given:
            del options["layer_types"]  # the config derives them
    if "kv_lora_rank" in given:  # latent attention has no groups, and its `head_dim` is the rotary part
        options |= {name: size for name, size in (("num_key_value_heads", 4), ("head_dim", 8)) if name in given}
    for name in default.sub_configs:
        if (sub := getattr(default, name)) is not None:
            options[name] = {"model_type": sub.model_type} | _tiny_options(sub, window)
    return options | EXTRA.get(default.model_type, {})


def tiny_model(kind: str, window: int) -> transformers.PreTrainedModel:
    """Build a model whose attention is sharp, so that a key wrongly seen or missed moves its logits."""
    config = transformers.AutoConfig.for_model(kind, **_tiny_options(transformers.AutoConfig.for_model(kind), window))
    with torch.device("meta"):
        if (count := transformers.AutoModelForCausalLM.from_config(config).num_parameters()) > MAX_PARAMETERS:
            raise ValueError(f"still has {count} parameters")
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    for parameter in model.parameters():
        if parameter.ndim > 1:
            torch.nn.init.normal_(parameter, std=0.1)
    for module in model.modules():  # unscaled scores would magnify rounding too much
        if getattr(module, "scaling", None) == 1:
            module.scaling = 0.25
    return model


class Dictation(transformers.LogitsProcessor):
    """Makes `generate` choose the given tokens, and keeps the logits that it was shown."""

    def __init__(self, ids: Tensor) -> None:
        self.ids, self.logits = ids, list[Any]()

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        self.logits.append(scores.clone())
        return torch.full_like(scores, -torch.inf).scatter(1, self.ids[:, input_ids.shape[1], None], 0.0)


def two_turns(model: transformers.PreTrainedModel, case: Case, dictation: Dictation, cache: Int8Cache | None) -> Any:
    """Generate twice with one cache, and return it."""
    for end in (case.prompt, case.prompt + NEW_TOKENS + 3):
        prompt = dictation.ids[:, :end]
        cache = model.generate(
            prompt,
            attention_mask=(prompt != 0).long(),
            logits_processor=[dictation],
            max_new_tokens=NEW_TOKENS,
            do_sample=False,
            use_cache=True,
            return_dict_in_generate=True,
            **({} if cache is None else {"cache": cache}),
        ).cache
    return cache


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:160]}"


def _distance(ours: Dictation, theirs: Dictation) -> float:
    got, wanted = (torch.stack(each.logits).nan_to_num(torch.nan, neginf=0.0) for each in (ours, theirs))
    norms = wanted.norm(dim=-1).clamp(min=1e-6)  # XLM gives zeros for a row that is padded on the left
    return ((got - wanted).norm(dim=-1) / norms).max().item()


def _dictations(case: Case) -> tuple[Dictation, Dictation]:
    shape = (2, case.prompt + 2 * NEW_TOKENS + 3)
    ids = torch.randint(3, VOCABULARY, shape, generator=torch.Generator().manual_seed(1))
    ids[1, : case.padding] = 0
    return Dictation(ids), Dictation(ids)


def check_case(model: transformers.PreTrainedModel, case: Case) -> tuple[str, str]:
    theirs, ours = _dictations(case)
    cache = Int8Cache(model)
    try:
        length = two_turns(model, case, theirs, None).get_seq_length()
    except Exception as error:
        return "untested", _describe(error)
    try:
        kept = two_turns(model, case, ours, cache) is cache and cache.get_seq_length() == length and cache.nbytes
    except Exception as error:
        if isinstance(error, NotImplementedError) and "Int8Cache" in str(error) and not ours.logits:
            raise
        return "wrong", f"{case}, after {len(ours.logits)} tokens: {_describe(error)}"
    distance = _distance(ours, theirs)
    if not kept:
        return "wrong", f"{case}: the cache was not kept"
    return "right" if distance < CLOSE else "wrong", f"{distance:.3f}"


def _build(kind: str, window: int) -> transformers.PreTrainedModel | str:
    """Return a tiny model, or why there is none. A model that is refused at its default size needs none."""
    try:
        return tiny_model(kind, window)
    except Exception as error:
        with torch.device("meta"):
            try:
                model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind))
            except Exception:
                return _describe(error)
        Int8Cache(model)
        return _describe(error)


def check(kind: str) -> tuple[str, str]:
    """Return "right", "refused", "wrong" or "untested", and the distances or the cause."""
    distances = []
    try:
        for window, cases in itertools.groupby(CASES, lambda case: case.window):
            if isinstance(model := _build(kind, window), str):
                return "untested", model
            for case in cases:
                outcome, detail = check_case(model, case)
                if outcome != "right":
                    return outcome, detail
                distances.append(detail)
    except NotImplementedError as error:
        return "refused", str(error).split(": ", 1)[1]
    except Exception as error:
        return "wrong", _describe(error)
    return "right", " ".join(distances)


def check_enable(kind: str) -> tuple[str, str]:
    """Return "served", "partly", "declined", "wrong" or "untested", and the distance with the reasons, or the cause."""
    runs = [(case, *_dictations(case)) for case in (Case(8, 9, 0), Case(8, 12, 3))]
    try:
        model = tiny_model(kind, 8).bfloat16()
        for case, theirs, _ in runs:
            two_turns(model, case, theirs, None)
    except Exception as error:
        return "untested", _describe(error)
    try:
        with enable(model) as handle:
            for case, _, ours in runs:
                two_turns(model, case, ours, None)
    except Exception as error:
        return "wrong", _describe(error)
    distance = max(_distance(ours, theirs) for _, theirs, ours in runs)
    outcome = ("partly" if handle.declined else "served") if handle.served else "declined"
    right = distance < CLOSE if handle.served else distance == 0
    return outcome if right else "wrong", f"{distance:.3f} {'; '.join(handle.declined)}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("kinds", nargs="*", metavar="MODEL_TYPE", help="such as llama; all of them by default")
    parser.add_argument("--enable", action="store_true", help="check enable(), not Int8Cache")
    arguments = parser.parse_args()
    kinds = arguments.kinds or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    if unknown := set(kinds) - set(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES):
        parser.error(f"not causal language models of transformers: {', '.join(sorted(unknown))}")
    huggingface_hub.constants.HF_HUB_OFFLINE = True  # some models look for kernels there
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    warnings.simplefilter("ignore")
    counts: collections.Counter[str] = collections.Counter()
    for kind in kinds:
        outcome, detail = (check_enable if arguments.enable else check)(kind)
        counts[outcome] += 1
        print(f"{kind:28} {outcome:9} {detail}", flush=True)
    print(f"transformers {transformers.__version__}:", ", ".join(f"{count} {each}" for each, count in counts.items()))
    return 1 if counts["wrong"] else 0


if __name__ == "__main__":
    sys.exit(main())
