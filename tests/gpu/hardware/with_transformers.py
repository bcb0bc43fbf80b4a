"""Times Transformers' `generate` on the suite's model, with every sequence in one batch."""

import json
import sys
import time

import torch
import transformers


def main() -> None:
    device, folder, tokens = sys.argv[1], sys.argv[2], int(sys.argv[3])
    # Older releases know this argument only by its first name.
    key = "dtype" if int(transformers.__version__.split(".")[0]) >= 5 else "torch_dtype"
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, **{key: torch.bfloat16})
    model.to(device)

    def seconds(sequences: int, new_tokens: int) -> float:
        prompts = torch.randint(40, 100, (sequences, tokens), device=device)
        started = time.perf_counter()
        model.generate(
            prompts,
            attention_mask=torch.ones_like(prompts),
            min_new_tokens=new_tokens,
            max_new_tokens=new_tokens,
            do_sample=False,
            pad_token_id=0,
        ).cpu()
        return time.perf_counter() - started

    rates = {}
    for sequences in (1, 4, 8):
        seconds(sequences, 2)
        rates[f"batch_{sequences}"] = sequences * tokens / seconds(sequences, tokens)
    versions = {"transformers": transformers.__version__, "torch": torch.__version__}
    print(json.dumps({**versions, "output_tokens_per_second": rates}))


if __name__ == "__main__":
    main()
