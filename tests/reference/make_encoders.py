"""Writes encoders.json: pooled states and scores from transformers for tiny random-weight models.

Needs torch and transformers: `python tests/reference/make_encoders.py`.
"""

import json
from itertools import islice
from pathlib import Path
from typing import Any

from make_expected import BASE, SEED, torch, transformers, weights

TEXT, QUERY = "High water is at six.", "When?"
TINY = BASE | {"vocab_size": 259, "max_position_embeddings": 128, "pad_token_id": 0}
ROBERTA = {"model_type": "xlm-roberta", "type_vocab_size": 1, "layer_norm_eps": 1e-5}
SCORES = {"id2label": {"0": "LABEL_0"}}
MODELS: dict[str, dict[str, Any]] = {
    "max": {"model_type": "bert", "architectures": ["BertModel"]},
    "mean": ROBERTA | {"architectures": ["XLMRobertaModel"]},
    "cls": ROBERTA | {"architectures": ["XLMRobertaModel"]},
    "lasttoken": {"model_type": "qwen3", "architectures": ["Qwen3Model"], "head_dim": 48},
    "score": ROBERTA | SCORES | {"architectures": ["XLMRobertaForSequenceClassification"]},
}


def tokens(text: str) -> list[int]:
    return [byte + 3 for byte in text.encode()]


def answer(name: str, config: dict[str, Any]) -> list[float]:
    settings = transformers.AutoConfig.for_model(**json.loads(json.dumps(config)))
    model = getattr(transformers, config["architectures"][0])(settings).eval()
    prefix = "model." if config["model_type"] == "qwen3" else ""
    with torch.no_grad():
        for key, tensor in model.named_parameters():
            values = islice(weights(prefix + key.removeprefix("roberta.")), tensor.numel())
            tensor.copy_(torch.tensor(list(values)).reshape(tensor.shape))
        if name == "score":
            row = model(torch.tensor([[1, *tokens(QUERY), 2, 2, *tokens(TEXT), 2]])).logits[0]
        else:
            states = model(torch.tensor([[1, *tokens(TEXT), 2]])).last_hidden_state[0]
            rows = {"max": states.amax(0), "mean": states.mean(0), "cls": states[0]}
            row = rows.get(name, states[-1])
    return [round(value, 4) for value in row.tolist()]


def main() -> None:
    versions = {"torch": torch.__version__, "transformers": transformers.__version__}
    head = {"versions": versions, "seed": SEED, "query": QUERY, "text": TEXT}
    lines = [
        json.dumps({"name": name, "config": TINY | own, "values": answer(name, TINY | own)})
        for name, own in MODELS.items()
    ]
    text = json.dumps(head)[:-1] + ', "models": [\n' + ",\n".join(lines) + "\n]}\n"
    Path(__file__).with_name("encoders.json").write_text(text)


if __name__ == "__main__":
    main()
