"""What the INT8 cache costs a real model: perplexity and next-token agreement beside the unquantised cache.

    python examples/kv_quality.py [--model NAME] [--text FILE] [--tokens N] [--dtype bfloat16] [--enable]

After a short prompt the text's tokens go in one at a time, so that no scale sees a later token. With --enable,
the second run has floorline's fast pass in place of the INT8 cache. --model may be a folder.
"""

import argparse
import copy
import hashlib
import platform
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

from floorline.integrations.transformers import Int8Cache, enable

PROMPT = 32
TOPIC = "types"  # "The standard type hierarchy" of the Python Language Reference, under the PSF License


@torch.inference_mode()
def predictions(model, tokens, cache):
    """Yield the log-probabilities of the next token, after each token that follows the prompt."""
    model(tokens[None, :PROMPT], cache=cache)
    for token in tokens[PROMPT:-1]:
        yield model(token.view(1, 1), cache=cache).logits[0, 0].double().log_softmax(-1)


def compare(model, ours, cache, tokens):
    """Return for each prediction both losses, whether the likeliest token is the same, and the KL divergence."""
    runs = predictions(model, tokens, DynamicCache(config=model.config)), predictions(ours, tokens, cache)
    rows = [
        [-plain[target], -other[target], plain.argmax() == other.argmax(), (plain.exp() * (plain - other)).sum()]
        for target, plain, other in zip(tokens[PROMPT + 1 :], *runs, strict=True)
    ]
    return torch.tensor(rows, dtype=torch.float64).unbind(1)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, help=f"a UTF-8 file; by default, Python's help topic {TOPIC!r}")
    parser.add_argument("--tokens", type=int, default=2048, help="how many to predict")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16", "float16"])
    parser.add_argument("--enable", action="store_true", help="compare enable(model) with the stock model")
    options = parser.parse_args()
    if options.enable and options.dtype == "float32":
        parser.error("--enable needs --dtype bfloat16 or float16")
    try:
        text = options.text.read_text(encoding="utf-8-sig") if options.text else topics[TOPIC]
    except (OSError, UnicodeError) as error:
        parser.error(f"--text: {error}")

    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokens = torch.tensor(AutoTokenizer.from_pretrained(options.model)(text, verbose=False).input_ids, device=device)
    if not 2 <= options.tokens <= (most := len(tokens) - PROMPT - 1):
        parser.error(f"--tokens: must be at least 2, and this text allows {max(most, 0)}")
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=options.dtype).to(device)
    ours = copy.deepcopy(model) if options.enable else model
    handle, cache = (enable(ours), DynamicCache(config=model.config)) if options.enable else (None, Int8Cache(model))
    plain, changed, same, divergence = compare(model, ours, cache, tokens[: PROMPT + 1 + options.tokens])

    name = options.text or f"help topic {TOPIC!r} of Python {platform.python_version()}"
    change = changed - plain
    print(f"{options.model}, {options.dtype}, on {device}")
    print(f"text: {name}, SHA-256 {hashlib.sha256(text.encode()).hexdigest()[:16]}, {len(same)} predictions")
    print(f"perplexity: {plain.mean().exp():.4f} stock, {changed.mean().exp():.4f} {'enabled' if handle else 'INT8'}")
    print(f"rise: {change.mean().expm1():+.3%}, standard error {change.std() / len(change) ** 0.5:.3%}")
    print(f"same next token: {same.mean():.2%}; mean KL divergence: {divergence.mean():.2e}")
    if handle:
        print(handle)


if __name__ == "__main__":
    main()
