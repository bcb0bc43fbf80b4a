"""Writes adapters/: what PEFT computes in float32 with seeded LoRA adapters.

Needs torch, transformers and peft.
"""

import json
import shutil
import tempfile
from importlib import import_module, metadata
from pathlib import Path
from typing import Any

import seeded_adapter

# By name, so that checking this file's types needs none of them.
torch = import_module("torch")
transformers = import_module("transformers")
peft = import_module("peft")

HERE = Path(__file__).parent
FOLDER = HERE / "adapters"
VERSIONS = {name: metadata.version(name) for name in ("torch", "transformers", "peft")}
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CASES, STEPS = 8, 32

# For each of these checkpoints, the settings and the type that the adapter is saved in.
TINY: dict[str, tuple[dict[str, Any], str]] = {
    "llama-yarn": (
        {
            "target_modules": "all-linear",
            "r": 4,
            "lora_alpha": 6,
            "rank_pattern": {"^model.layers.0.self_attn.q_proj": 17, "down_proj": 1},
            "alpha_pattern": {r"1\.mlp\.(gate|up)_proj": 2.5, "up_proj": 9},
        },
        "float32",
    ),
    "granite": (
        {"target_modules": ["v_proj", "up_proj"], "layers_to_transform": [1], "use_rslora": True},
        "bfloat16",
    ),
    "gemma4": ({"target_modules": r".*language_model.*_proj", "r": 2, "lora_alpha": 2}, "float16"),
    "qwen3_moe": ({"target_modules": ["q_proj", "k_proj", "o_proj"], "r": 3}, "float32"),
}
REAL: dict[str, dict[str, Any]] = {
    "all": {"target_modules": "all-linear", "r": 16, "lora_alpha": 32},
    "stabilised": {"target_modules": ["q_proj", "v_proj"], "r": 128, "use_rslora": True},
    "patterned": {
        "target_modules": ["k_proj", "o_proj", "gate_proj", "down_proj"],
        "lora_alpha": 24,
        "rank_pattern": {r"1\d\.mlp\.down_proj": 40, "k_proj": 3},
        "alpha_pattern": {"gate_proj": 10, "k_proj": 6},
    },
}


def base(source: str | Path) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)


def adapted(source: str | Path, settings: dict[str, Any]) -> Any:
    return peft.get_peft_model(base(source), peft.LoraConfig(task_type="CAUSAL_LM", **settings))


def tiny(name: str, tokens: list[int], positions: list[int]) -> list[float]:
    (settings, dtype), source = TINY[name], HERE / "checkpoints" / name
    torch.manual_seed(1)
    model = adapted(source, settings)
    model.peft_config["default"].base_model_name_or_path = name
    for key, weight in model.named_parameters():
        if "lora_" in key:
            weight.data = weight.data.normal_(std=0.15).to(getattr(torch, dtype))
    model.save_pretrained(FOLDER / name, save_embedding_layers=False)
    (FOLDER / name / "README.md").unlink()
    model = peft.PeftModel.from_pretrained(base(source), FOLDER / name).eval()
    rows = model(torch.tensor([tokens])).logits[0, positions].tolist()
    return [round(logit, 4) for row in rows for logit in row]


def real(settings: dict[str, Any], seed: int, prompts: list[list[int]]) -> dict[str, Any]:
    model = adapted(MODEL, settings)
    shape, modules = model.config.to_dict(), dict(model.base_model.model.named_modules())
    ranks = [getattr(modules[it], "r", {}).get("default", 0) for it in seeded_adapter.shapes(shape)]
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        config = json.loads(Path(folder, "adapter_config.json").read_text())
        seeded_adapter.write(Path(folder), shape, config, ranks, seed)
        model = peft.PeftModel.from_pretrained(base(MODEL), folder).eval()
    cases = []
    for prompt in prompts:
        tokens: list[int] = []
        logprobs, cache = [], None
        for _ in range(STEPS):
            output = model(torch.tensor([tokens[-1:] or prompt]), past_key_values=cache)
            best, cache = output.logits[0, -1].log_softmax(0).max(0), output.past_key_values
            tokens.append(int(best.indices))
            logprobs.append(round(float(best.values), 4))
        cases.append({"tokens": tokens, "logprobs": logprobs})
    return {"config": config, "ranks": ranks, "seed": seed, "cases": cases}


def save(name: str, head: dict[str, Any], key: str, items: dict[str, Any]) -> None:
    lines = ",\n".join(f'"{it}": {json.dumps(value)}' for it, value in items.items())
    start = json.dumps({"versions": VERSIONS} | head)[:-1]
    (FOLDER / name).write_text(f'{start}, "{key}": {{\n{lines}\n}}}}\n')


def main() -> None:
    shutil.rmtree(FOLDER, ignore_errors=True)
    known = json.loads((HERE / "checkpoints/expected.json").read_text())
    logits = {name: tiny(name, known["tokens"], known["positions"]) for name in TINY}
    save("expected.json", {}, "logits", logits)
    cases = json.loads((HERE / "smollm2-135m.json").read_text())["cases"][:CASES]
    prompts = [case["prompt_token_ids"] for case in cases]
    adapters = {name: real(it, seed, prompts) for seed, (name, it) in enumerate(REAL.items())}
    save("smollm2-135m.json", {"model": MODEL}, "adapters", adapters)


if __name__ == "__main__":
    with torch.no_grad():
        main()
