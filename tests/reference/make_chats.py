"""Writes chats.json: what transformers makes of a few chats with real checkpoints, in float32.

Needs torch and transformers, and 16 GB of memory.
"""

import json
from importlib import import_module, metadata
from pathlib import Path
from typing import Any

# By name, so that checking this file's types needs neither.
torch = import_module("torch")
transformers = import_module("transformers")

# Without these system messages, each template would print today's date.
MODELS = {
    "ibm-granite/granite-3.1-1b-a400m-instruct": "You are a helpful assistant.",
    "ibm-granite/granite-3.3-2b-instruct": "You are a helpful assistant.",
    "HuggingFaceTB/SmolLM3-3B": "You are a helpful assistant. /system_override /no_think",
}
LEDGER = "\n".join(f"Crate {at}: {at * 37 % 91} kg, for berth {at * 5 % 7}." for at in range(40))
CHATS = [
    ["Why are there two tides a day?"],
    ["Write a Python function that reverses the words of a sentence."],
    ["Übersetze ins Japanische: Der Hafen öffnet um 7 Uhr. 🚢"],
    ["Name a river.", "The Loire.", "Which cities lie on it?"],
    [f"{LEDGER}\n\nDescribe crate 17, and then this list as a whole."],
]
STEPS = 24


def record(tokenizer: Any, model: Any, messages: list[dict[str, str]]) -> dict[str, Any]:
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    tokens: list[int] = []
    logprobs, margins, cache = [], [], None
    while len(tokens) < STEPS and tokenizer.eos_token_id not in tokens:
        output = model(torch.tensor([tokens[-1:] or prompt]), past_key_values=cache, use_cache=True)
        best, cache = output.logits[0, -1].log_softmax(-1).topk(2), output.past_key_values
        tokens.append(int(best.indices[0]))
        logprobs.append(round(float(best.values[0]), 4))
        margins.append(round(float(best.values[0] - best.values[1]), 4))
    case = {"messages": messages, "prompt": prompt, "tokens": tokens}
    return case | {"logprobs": logprobs, "margins": margins}


def cases_of(name: str, system: str) -> list[str]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    cases = []
    for chat in CHATS:
        turns = [
            {"role": ("user", "assistant")[at % 2], "content": it} for at, it in enumerate(chat)
        ]
        with torch.no_grad():
            case = record(tokenizer, model, [{"role": "system", "content": system}, *turns])
        cases.append(json.dumps(case, separators=(",", ":")))
    return cases


def main() -> None:
    versions = json.dumps({name: metadata.version(name) for name in ("torch", "transformers")})
    models = [
        f'"{name}": [\n' + ",\n".join(cases_of(name, it)) + "\n]" for name, it in MODELS.items()
    ]
    text = f'{{"versions": {versions}, "models": {{\n' + ",\n".join(models) + "\n}}\n"
    Path(__file__).with_name("chats.json").write_text(text)


if __name__ == "__main__":
    main()
