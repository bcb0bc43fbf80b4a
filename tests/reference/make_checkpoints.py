"""Writes checkpoints/: tiny seeded models as their libraries save them, and their float32 logits.

Needs torch, transformers, accelerate, compressed-tensors, and autoawq (`pip install --no-deps`).
"""

import json
import shutil
import sys
import types
from collections.abc import Callable
from importlib import import_module, metadata, util
from pathlib import Path
from typing import Any

# By name, so that checking this file's types needs none of them.
torch = import_module("torch")
transformers = import_module("transformers")
safetensors = import_module("safetensors.torch")
compressed = import_module("compressed_tensors")
quantization = import_module("compressed_tensors.quantization")

Config = dict[str, Any]
Tensors = dict[str, Any]

FOLDER = Path(__file__).with_name("checkpoints")
VOCAB = 41
TOKENS = [(index * index * 7 + index // 3) % VOCAB for index in range(200)]
POSITIONS = [0, 17, 40, 41, 150, 151, 198, 199]

BASE: Config = {
    "num_hidden_layers": 2,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "vocab_size": VOCAB,
    "max_position_embeddings": 256,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
GRANITE = {
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "embedding_multiplier": 12.0,
    "attention_multiplier": 0.125,
    "residual_multiplier": 0.7,
    "logits_scaling": 2.0,
}
QWEN3_MOE = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
GPT_OSS = {
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "sliding_window": 23,
    "swiglu_limit": 1.5,
    "rope_parameters": YARN | {"rope_theta": 150000.0, "truncate": False},
}
GEMMA = {"sliding_window": 23, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA3 = GEMMA | {
    "query_pre_attn_scalar": 21,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
GEMMA4 = GEMMA | {
    "num_attention_heads": 2,
    "head_dim": 256,
    "global_head_dim": 512,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 3.0,
    "use_bidirectional_attention": "vision",
}
VISION = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "patch_size": 2,
}
# Rows of several groups.
WIDE = {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 128}
WIDE_MOE = WIDE | QWEN3_MOE | {"moe_intermediate_size": 64, "num_experts": 3}


def seeded(kind: str, changes: Config, vision: Config | None = None) -> Any:
    torch.manual_seed(19)
    # transformers rewrites the nested settings that it is given.
    settings = json.loads(json.dumps(BASE | changes))
    if vision is None:
        config = transformers.AutoConfig.for_model(kind, **settings)
        model = transformers.AutoModelForCausalLM.from_config(config)
    else:
        config = transformers.AutoConfig.for_model(kind, text_config=settings, vision_config=vision)
        model = transformers.AutoModelForImageTextToText.from_config(config)
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if "norm" in name or "scalar" in name:
                # Gemma 4 does not divide its scores, so its trained norms of heads are small.
                size = (
                    0.25
                    if kind == "gemma4" and name.endswith(("q_norm.weight", "k_norm.weight"))
                    else 1
                )
                tensor.copy_(size * (torch.rand_like(tensor) + (-0.5 if kind == "gemma3" else 0.5)))
            elif tensor.is_floating_point():
                tensor.normal_(0, 1.5 if "sinks" in name else 0.15)
    return model.to(torch.bfloat16)


def plain(kind: str, changes: Config, vision: Config | None = None) -> Callable[[Path], Any]:
    def write(folder: Path) -> Any:
        seeded(kind, changes, vision).save_pretrained(folder)
        return read(folder, multimodal=vision is not None)

    return write


def read(folder: Path, multimodal: bool = False, **options: Any) -> Any:
    kind = (
        transformers.AutoModelForImageTextToText
        if multimodal
        else transformers.AutoModelForCausalLM
    )
    return kind.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager", **options)


def rewrite(folder: Path, settings: Config | None, change: Callable[[str, Any], Tensors]) -> None:
    """Replaces each tensor by what `change` makes of it, and sets `quantization_config`."""
    file = folder / "model.safetensors"
    tensors: Tensors = {}
    for name, tensor in safetensors.load_file(file).items():
        tensors |= {key: value.contiguous().clone() for key, value in change(name, tensor).items()}
    safetensors.save_file(tensors, file, {"format": "pt"})
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": settings}
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")


def quantised(
    kind: str,
    changes: Config,
    settings: Config,
    quantise: Callable[[str, Any], tuple[Tensors, Any]],
) -> Callable[[Path], Any]:
    """`quantise` gives a module's tensors, and the weights that the format's library reads from them."""

    def write(folder: Path) -> Any:
        restored: Tensors = {}

        def change(name: str, tensor: Any) -> Tensors:
            if not name.endswith("_proj.weight"):
                return {name: tensor}
            module = name.removesuffix(".weight")
            tensors, restored[name] = quantise(module, tensor)
            return {f"{module}.{key}": value for key, value in tensors.items()}

        twin = folder.with_name("unquantised")
        for place in (folder, twin):
            seeded(kind, changes).save_pretrained(place)
        rewrite(folder, settings, change)
        rewrite(twin, None, lambda name, tensor: {name: restored.get(name, tensor).float()})
        config = json.loads((twin / "config.json").read_text())
        del config["quantization_config"]
        (twin / "config.json").write_text(json.dumps(config))
        model = read(twin)
        shutil.rmtree(twin)
        return model

    return write


def fp8(kind: str, changes: Config, block: list[int] | None) -> Callable[[Path], Any]:
    library = import_module("transformers.integrations.finegrained_fp8")
    config = transformers.FineGrainedFP8Config(
        weight_block_size=block, modules_to_not_convert=["lm_head", "model.layers.0.mlp.gate"]
    )
    owner = types.SimpleNamespace(quantization_config=config)

    def quantise(module: str, weight: Any) -> tuple[Tensors, Any]:
        written = library.Fp8Quantize(owner).convert({"it.weight": weight})
        codes, scales = written["it.weight"], written["it.weight_scale_inv"]
        restored = library.Fp8Dequantize(owner)._dequantize_one(codes, scales, torch.float32)
        return {"weight": codes, "weight_scale_inv": scales}, restored

    return quantised(kind, changes, config.to_dict(), quantise)


def awq(kind: str, changes: Config, group: int) -> Callable[[Path], Any]:
    # The package's own start imports models that this transformers no longer has.
    spec = util.find_spec("awq")
    assert spec is not None and spec.submodule_search_locations
    for name in ("awq", "awq.modules", "awq.modules.linear"):
        sys.modules[name] = package = types.ModuleType(name)
        package.__path__ = [str(Path(spec.submodule_search_locations[0], *name.split(".")[1:]))]
    gemm = import_module("awq.modules.linear.gemm")

    def quantise(module: str, weight: Any) -> tuple[Tensors, Any]:
        groups = weight.float().unflatten(1, (-1, group))
        scales = ((groups.amax(-1) - groups.amin(-1)) / 15).half().float()
        zeros = (-groups.amin(-1) / scales).round().clamp(0, 15)
        levels = (groups / scales[..., None] + zeros[..., None]).round().clamp(0, 15)
        linear = torch.nn.Linear(*reversed(weight.shape), bias=False)
        linear.weight.data = ((levels - zeros[..., None]) * scales[..., None]).flatten(1)
        packed = gemm.WQLinear_GEMM.from_linear(linear, 4, group, False, scales.T, zeros.T)
        restored = gemm.dequantize_gemm(
            packed.qweight, packed.qzeros, packed.scales.float(), 4, group
        )
        return dict(packed.state_dict()), restored.T

    settings = {"quant_method": "awq", "bits": 4, "group_size": group, "zero_point": True}
    settings |= {"version": "gemm", "modules_to_not_convert": ["mlp.gate", "lm_head"]}
    return quantised(kind, changes, settings, quantise)


def compressed_tensors(
    kind: str, changes: Config, form: str, **weights: Any
) -> Callable[[Path], Any]:
    arguments = quantization.QuantizationArgs(**weights)
    scheme = quantization.QuantizationScheme(targets=["Linear"], weights=arguments, format=form)
    config = quantization.QuantizationConfig(
        config_groups={"group_0": scheme},
        format=form,
        ignore=["lm_head", "re:.*mlp.gate$"],
        quantization_status="compressed",
    )
    compressor = compressed.BaseCompressor.get_value_from_registry(form)
    calculate = import_module("compressed_tensors.quantization.utils").calculate_qparams

    def quantise(module: str, weight: Any) -> tuple[Tensors, Any]:
        rows, columns = weight.shape
        block = arguments.block_structure or (1, arguments.group_size or columns)
        block = (rows, columns) if weights["strategy"] == "tensor" else block
        pool = torch.nn.MaxPool2d(tuple(block), ceil_mode=True)
        lowest, highest = (sign * pool(sign * weight[None])[0] for sign in (-1, 1))
        scale, zero = calculate(lowest, highest, arguments)
        if weights["strategy"] == "tensor":
            scale, zero = scale.reshape(1), zero.reshape(1)
        state = {"weight": weight, "weight_scale": scale, "weight_zero_point": zero}
        written = compressor.compress(state, scheme)
        wide = {
            key: it.float() if it.dtype == torch.bfloat16 else it for key, it in written.items()
        }
        return written, compressor.decompress(wide, scheme)["weight"]

    return quantised(kind, changes, config.model_dump(mode="json"), quantise)


def gpt_oss_mxfp4(folder: Path) -> Any:
    """transformers writes this format only on a GPU. It reads these random codes."""

    def change(name: str, tensor: Any) -> Tensors:
        if not name.endswith("_proj"):
            return {name: tensor}
        experts, columns, rows = tensor.shape
        shape = (experts, rows, columns // 32)
        return {
            f"{name}_blocks": torch.randint(0, 256, (*shape, 16), dtype=torch.uint8),
            f"{name}_scales": torch.randint(121, 124, shape, dtype=torch.uint8),
        }

    seeded("gpt_oss", GPT_OSS).save_pretrained(folder)
    kept = [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ]
    rewrite(folder, {"quant_method": "mxfp4", "modules_to_not_convert": kept}, change)
    return read(folder, quantization_config=transformers.Mxfp4Config(dequantize=True)).float()


FLOAT8: Config = {"form": "float-quantized", "num_bits": 8, "type": "float"}
INT4: Config = {"form": "pack-quantized", "num_bits": 4, "type": "int"}
MODELS: dict[str, Callable[[Path], Any]] = {
    "llama-yarn": plain("llama", {"rope_parameters": YARN | {"rope_theta": 10000.0}}),
    "granite": plain("granite", GRANITE),
    "granitemoe": plain("granitemoe", GRANITE | {"num_local_experts": 3, "intermediate_size": 32}),
    "smollm3": plain("smollm3", {"no_rope_layer_interval": 2}),
    "qwen3_moe": plain("qwen3_moe", QWEN3_MOE | {"mlp_only_layers": [0]}),
    "gpt_oss": plain("gpt_oss", GPT_OSS | {"intermediate_size": 32}),
    "gemma3": plain("gemma3", GEMMA3, VISION | {"image_size": 32}),
    "gemma4": plain(
        "gemma4",
        GEMMA4,
        VISION | {"num_key_value_heads": 1, "head_dim": 8, "position_embedding_size": 4},
    ),
    "gpt_oss-mxfp4": gpt_oss_mxfp4,
    "fp8-tensor": fp8("llama", WIDE, None),
    "fp8-block": fp8("qwen3_moe", WIDE_MOE | {"norm_topk_prob": True}, [32, 32]),
    "awq": awq("qwen3_moe", WIDE_MOE, 64),
    "compressed-fp8-tensor": compressed_tensors("llama", WIDE, strategy="tensor", **FLOAT8),
    "compressed-fp8-channel": compressed_tensors("qwen3", WIDE, strategy="channel", **FLOAT8),
    "compressed-fp8-block": compressed_tensors(
        "llama",
        WIDE | {"intermediate_size": 96},
        strategy="block",
        block_structure=[64, 64],
        **FLOAT8,
    ),
    "compressed-int4": compressed_tensors(
        "qwen3_moe", WIDE_MOE, strategy="group", group_size=32, **INT4
    ),
    "compressed-int4-zeros": compressed_tensors(
        "llama", WIDE, strategy="group", group_size=64, symmetric=False, **INT4
    ),
    "compressed-mxfp4": compressed_tensors(
        "llama",
        WIDE,
        "mxfp4-pack-quantized",
        num_bits=4,
        type="float",
        strategy="group",
        group_size=32,
        scale_dtype=torch.uint8,
        zp_dtype=torch.uint8,
    ),
}


def main() -> None:
    shutil.rmtree(FOLDER, ignore_errors=True)
    lines = []
    for name, write in MODELS.items():
        with torch.no_grad():
            rows = write(FOLDER / name).eval()(torch.tensor([TOKENS])).logits[0, POSITIONS].tolist()
        (FOLDER / name / "generation_config.json").unlink()
        lines.append(f'"{name}": {[round(logit, 4) for row in rows for logit in row]}')
    libraries = ("torch", "transformers", "compressed-tensors", "autoawq")
    versions = {name: metadata.version(name) for name in libraries}
    head = json.dumps({"versions": versions, "tokens": TOKENS, "positions": POSITIONS})
    text = head[:-1] + ', "logits": {\n' + ",\n".join(lines) + "\n}}\n"
    (FOLDER / "expected.json").write_text(text)


if __name__ == "__main__":
    main()
