"""Times one layer of PyTorch's fused attention, with the heads of Llama 3.1 8B."""

import json
import sys
import time

import torch

HEADS, KV_HEADS, WIDTH = 32, 8, 128


def milliseconds(device: str, sequences: int, queries: int, context: int) -> float:
    def random(heads: int, tokens: int) -> torch.Tensor:
        return torch.randn(sequences, heads, tokens, WIDTH, device=device, dtype=torch.bfloat16)

    tensors = random(HEADS, queries), random(KV_HEADS, context), random(KV_HEADS, context)

    def run(rounds: int) -> float:
        started = time.perf_counter()
        for _ in range(rounds):
            out = torch.nn.functional.scaled_dot_product_attention(
                *tensors, is_causal=queries > 1, enable_gqa=True
            )
        out[0, 0, 0].cpu()
        return (time.perf_counter() - started) * 1000 / rounds

    run(2)
    return run(20)


def main() -> None:
    device, figures = sys.argv[1], {}
    for context in (128, 2048, 8192) if device == "cuda" else (16,):
        figures[f"prefill_{context}"] = milliseconds(device, 1, context, context)
        for sequences in (1, 8, 32, 64):
            figures[f"decode_{sequences}_at_{context}"] = milliseconds(
                device, sequences, 1, context
            )
    print(json.dumps({"torch": torch.__version__, "milliseconds_for_a_layer": figures}))


if __name__ == "__main__":
    main()
