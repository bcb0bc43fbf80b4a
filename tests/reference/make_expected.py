"""Writes architectures.json: float32 logits from transformers for tiny random-weight models.

The weights repeat `weights` in enclave/loader/src/testing.rs, so none are stored.
Needs torch and transformers: `python tests/reference/make_expected.py`.
"""

import json
from collections.abc import Iterator
from importlib import import_module
from itertools import islice
from pathlib import Path
from typing import Any

# By name, so that checking this file's types does not need either package.
torch = import_module("torch")
transformers = import_module("transformers")

SEED = 7
VOCAB = 41
TOKENS = [(index * index * 7 + index // 3) % VOCAB for index in range(700)]
POSITIONS = [0, 17, 150, 699]

BASE: dict[str, Any] = {
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": VOCAB,
    "max_position_embeddings": 1024,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 128,
}
MODELS: dict[str, dict[str, Any]] = {
    "llama": {"model_type": "llama", "num_key_value_heads": 4},
    "llama-linear": {
        "model_type": "llama",
        "rope_scaling": {"type": "linear", "factor": 4.0},
    },
    "llama3": {
        "model_type": "llama",
        "head_dim": 32,
        "tie_word_embeddings": True,
        "rope_theta": 500000.0,
        "rope_scaling": LLAMA3_ROPE,
    },
    "mistral": {
        "model_type": "mistral",
        "num_key_value_heads": 1,
        "sliding_window": 37,
    },
    "mistral-no-window": {
        "model_type": "mistral",
        "sliding_window": None,
        "rms_norm_eps": 0.01,
    },
    "qwen2": {
        "model_type": "qwen2",
        "hidden_size": 224,
        "num_attention_heads": 14,
        "tie_word_embeddings": True,
        "rope_theta": 1000000.0,
        "sliding_window": 32,
        "use_sliding_window": False,
    },
    "qwen3": {
        "model_type": "qwen3",
        "head_dim": 48,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1000000.0},
    },
}


def weights(name: str) -> Iterator[float]:
    def step(state: int) -> int:
        return (state * 6364136223846793005 + 1) % 2**64

    state, is_gain = SEED, name.lower().endswith("norm.weight")
    for letter in name.encode():
        state = step(state ^ letter)
    while True:
        state = step(state)
        byte = state >> 56
        yield 0.5 + byte // 2 / 128 if is_gain else (byte - 128) / 512


def logits(config: dict[str, Any]) -> list[list[float]]:
    # transformers rewrites the nested settings that it is given.
    settings = transformers.AutoConfig.for_model(**json.loads(json.dumps(config)))
    model = transformers.AutoModelForCausalLM.from_config(settings, attn_implementation="eager")
    with torch.no_grad():
        for name, tensor in model.named_parameters():
            values = list(islice(weights(name), tensor.numel()))
            tensor.copy_(torch.tensor(values).reshape(tensor.shape))
        rows = model.eval()(torch.tensor([TOKENS])).logits[0, POSITIONS].tolist()
    return [[round(logit, 4) for logit in row] for row in rows]


def main() -> None:
    head = {
        "versions": {
            "torch": torch.__version__,
            "transformers": transformers.__version__,
        },
        "seed": SEED,
        "tokens": TOKENS,
        "positions": POSITIONS,
    }
    lines = [
        json.dumps({"name": name, "config": BASE | changes, "logits": logits(BASE | changes)})
        for name, changes in MODELS.items()
    ]
    text = json.dumps(head)[:-1] + ', "models": [\n' + ",\n".join(lines) + "\n]}\n"
    Path(__file__).with_name("architectures.json").write_text(text)


if __name__ == "__main__":
    main()
