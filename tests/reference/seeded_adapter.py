"""Writes a LoRA adapter for a SmolLM2 model as PEFT would, so that no weights need storing."""

import json
from pathlib import Path
from typing import Any

import numpy as np

ATTENTION = ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "self_attn.o_proj"]
PROJECTIONS = [*ATTENTION, "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"]


def shapes(model: dict[str, Any]) -> dict[str, tuple[int, int]]:
    """The rows and columns of each projection of the model with this config.json."""
    hidden, inner = model["hidden_size"], model["intermediate_size"]
    keys = hidden // model["num_attention_heads"] * model["num_key_value_heads"]
    rows = [hidden, keys, keys, hidden, inner, inner, hidden]
    return {
        f"model.layers.{layer}.{name}": (count, inner if name == "mlp.down_proj" else hidden)
        for layer in range(model["num_hidden_layers"])
        for name, count in zip(PROJECTIONS, rows, strict=True)
    }


def write(
    folder: Path, model: dict[str, Any], config: dict[str, Any], ranks: list[int], seed: int
) -> None:
    """`ranks` has one for each projection, or 0."""
    # Unlike numpy's newer generators, this one never changes.
    random = np.random.RandomState(seed)
    header: dict[str, Any] = {}
    data = bytearray()
    for (module, (rows, columns)), rank in zip(shapes(model).items(), ranks, strict=True):
        matrices = [("A", (rank, columns), columns**-0.5), ("B", (rows, rank), 0.03)]
        for matrix, shape, size in matrices if rank else []:
            start = len(data)
            data += (random.standard_normal(shape) * size).astype("<f4").tobytes()
            fields = {"dtype": "F32", "shape": shape, "data_offsets": [start, len(data)]}
            header[f"base_model.model.{module}.lora_{matrix}.weight"] = fields
    head = json.dumps(header).encode()
    folder.mkdir(exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps(config))
    with (folder / "adapter_model.safetensors").open("wb") as file:
        file.writelines([len(head).to_bytes(8, "little"), head, data])
