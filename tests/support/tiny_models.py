"""Tiny random transformers models. Their weights are large enough that attention is sharp, so a key that is wrongly
seen or missed moves the logits far more than quantisation does."""

import contextlib
import copy
from unittest import mock

import torch
import transformers

from floorline import ops
from support.kernels import DEVICE

SIZES = {
    "vocab_size": 97,
    "hidden_size": 64,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "initializer_range": 0.15,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
CLOSE = 0.05  # of the logits' norm


def tiny(kind="llama", dtype=torch.float32, **more):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | more)
    return transformers.AutoModelForCausalLM.from_config(config).to(DEVICE, dtype).eval()


def token_ids(batch, length, padding=()):
    ids = torch.randint(1, 97, (batch, length), generator=torch.Generator().manual_seed(1)).to(DEVICE)
    for row, count in enumerate(padding):
        ids[row, :count] = 0
    return ids


def logits(model, ids, ends, cache):
    """Return the logits of the real tokens of `ids`, fed in pieces from what the cache holds to each of `ends`."""
    found, mask = [], ids != 0
    for end in ends:
        start = cache.get_seq_length()
        positions = (mask.cumsum(1) - 1).clamp(min=0)[:, start:end]
        output = model(ids[:, start:end], attention_mask=mask[:, :end], position_ids=positions, cache=cache)
        found.append(output.logits[mask[:, start:end]].float())
    return torch.cat(found)


def generate(model, prompt, cache, tokens, **options):
    keep = {"output_logits": True, "return_dict_in_generate": True, "suppress_tokens": [0], "max_new_tokens": tokens}
    return model.generate(input_ids=prompt, attention_mask=(prompt != 0).long(), cache=cache, **keep | options)


def distance(got, wanted):
    return ((got - wanted).norm(dim=-1) / wanted.norm(dim=-1)).max().item()


@contextlib.contextmanager
def decode_calls():
    """Yield a mock that counts the attention calls served straight from the codes."""
    with mock.patch.object(ops.Int8KVCache, "attend", autospec=True, side_effect=ops.Int8KVCache.attend) as attend:
        yield attend


# What each family with a fast pass needs beside SIZES, to have all its kinds of layer. A GPU gets its tuned kernels.
HEAD = {"head_dim": 64, "hidden_size": 128} if DEVICE.type == "cuda" else {}
FAMILIES = {
    "llama": {"attention_bias": True},
    "mistral": {"sliding_window": 8},
    "qwen2": {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1},
    "qwen3": {"tie_word_embeddings": True},
    "qwen3_5_text": {
        "layer_types": ["linear_attention", "full_attention"],
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 64,
    },
    "gpt_oss": {"sliding_window": 8, "num_local_experts": 4, "num_experts_per_tok": 4},  # no near tie changes an expert
}


def family(kind, dtype=torch.bfloat16, **more):
    """Return a tiny model whose norms and biases are random too, since ones and zeros would hide their loss."""
    model = tiny(kind, dtype, **HEAD | FAMILIES.get(kind, {}) | more)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if "norm" in name or name.endswith(("bias", "sinks")):
                weight += 0.3 * torch.randn_like(weight)
    return model


class Judge:
    """Copies of a stock model in fp32 and in its own dtype, which score logits of the tokens that they are shown."""

    def __init__(self, model):
        self.stock, self.exact = copy.deepcopy(model), copy.deepcopy(model).float()

    def check(self, got, ids, mask, allowed=1.5):
        """Require that the logits of the last tokens of `ids` be about as close to fp32's as the stock model's are."""
        inputs = {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)}
        real = mask[:, -got.shape[1] :].bool()
        stock, exact = (
            model(ids, **inputs).logits[:, -got.shape[1] :][real].float() for model in (self.stock, self.exact)
        )
        ours, theirs = ((each - exact).norm(dim=-1) / exact.norm(dim=-1) for each in (got[real].float(), stock))
        assert ours.mean() <= allowed * theirs.mean() and ours.max() <= 2 * allowed * theirs.max()

    def check_generated(self, output, prompt_mask, allowed=1.5):
        got = torch.stack(output.logits, 1)
        mask = torch.nn.functional.pad(prompt_mask.long(), (0, got.shape[1] - 1), value=1)
        self.check(got, output.sequences[:, :-1], mask, allowed)
