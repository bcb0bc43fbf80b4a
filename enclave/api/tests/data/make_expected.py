"""Records how Transformers renders and encodes conversations.json. See README.md."""

import argparse
import copy
import json
from datetime import UTC, datetime
from pathlib import Path
from typing import Any
from unittest.mock import patch

from jinja2 import TemplateError
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors
from tokenizers.trainers import BpeTrainer
from transformers import PreTrainedTokenizerFast

HERE = Path(__file__).parent
NOW = datetime.fromtimestamp(1709251199, UTC)  # The last second of a leap day.
SPECIAL = (
    "<s> </s> <|im_start|> <|im_end|> <|start_header_id|> <|end_header_id|> <|eot_id|> "
    "<|python_tag|> [INST] [/INST] [TOOL_CALLS] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] "
    "[TOOL_RESULTS] [/TOOL_RESULTS]"
)
SPECIAL_AFTER_PLAIN = (
    "<|start|> <|channel|> <|constrain|> <|message|> <|end|> <|call|> <|return|> <|tool_call|> "
    '<|channel> <channel|> <|tool_call> <tool_call|> <|"|> <|tool_response> <turn|>'
)
PLAIN = "<tool_call> </tool_call> <tool_response> </tool_response> <think> </think>"
WORDS = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
CORPUS = [
    'the tide at Brest and at Cork is high>\n{"name": "tide", "arguments": {"port": "a"}}\n',
    'Hello, user and assistant system\n\n{"ok": true, "n": [1, 2], "s": null}]  ö false',
]


def train(byte_level: bool) -> Tokenizer:
    """A small tokenizer of Llama 3's and Qwen's kind, or of Mistral's."""
    tokenizer = Tokenizer(models.BPE(byte_fallback=not byte_level))
    if byte_level:
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
            [
                pre_tokenizers.Split(Regex(WORDS), "isolated"),
                pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
            ]
        )
        tokenizer.decoder = decoders.ByteLevel()
        trainer = BpeTrainer(initial_alphabet=sorted(pre_tokenizers.ByteLevel.alphabet()))
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        tokenizer.decoder = decoders.Sequence([decoders.Metaspace(), decoders.ByteFallback()])
        trainer = BpeTrainer(special_tokens=[f"<0x{byte:02X}>" for byte in range(256)])
    tokenizer.train_from_iterator(CORPUS, trainer)
    # Byte tokens belong to the vocabulary, and are not control tokens.
    tokenizer = Tokenizer.from_str(
        json.dumps(json.loads(tokenizer.to_str()) | {"added_tokens": []})
    )
    tokenizer.add_special_tokens(SPECIAL.split())
    tokenizer.add_tokens(PLAIN.split())
    tokenizer.add_special_tokens(SPECIAL_AFTER_PLAIN.split())
    begin = [("<s>", tokenizer.token_to_id("<s>"))]
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=begin)
    return tokenizer


def checksum(ids: list[int]) -> int:
    total = 0
    for token in ids:
        total = (total * 1_000_003 + token + 1) % 2**32
    return total


def as_we_pass_them(messages: list[Any], template: str) -> list[Any]:
    """Some templates would drop calls, or read thinking from a key of their own."""
    for message in messages:
        calls = [
            json.dumps(it["function"], ensure_ascii=False) for it in message.get("tool_calls", [])
        ]
        if calls and "tool_calls" not in template:
            tagged = [f"<tool_call>\n{call}\n</tool_call>" for call in calls]
            written = (
                [f"<|tool_call|>[{', '.join(calls)}]"] if "<|tool_call|>" in template else tagged
            )
            message["content"] = "\n".join(filter(None, [message["content"], *written]))
        if "<|channel|>" in template and "reasoning_content" in message:
            message["thinking"] = message["reasoning_content"]
    return messages


def expect(template: str, request: dict[str, Any], tokenizers: list[Any]) -> list[Any] | None:
    """The text, then a checksum of each tokenizer's ids. None if the template refuses."""
    messages = copy.deepcopy(request["messages"])
    for message in messages:
        for call in message.get("tool_calls", []):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    if "tools" in request:
        messages = as_we_pass_them(messages, template)
    options = {
        "chat_template": template,
        "tools": request.get("tools"),
        "return_dict": False,
    }
    options |= {"add_generation_prompt": True} | request.get("chat_template_kwargs", {})
    options["thinking"] = options.get("enable_thinking", False)
    try:
        text = tokenizers[0].apply_chat_template(messages, tokenize=False, **options)
    except TemplateError:
        return None
    return [
        text,
        *(checksum(one.apply_chat_template(messages, **options)) for one in tokenizers),
    ]


def applies(template: str, name: str, request: dict[str, Any]) -> bool:
    """Leaves out what we render differently on purpose, as docs/api.md describes."""
    if name == "inline_thinking":
        return "'</think>'" in template or '"</think>"' in template
    if name in ("thinking_off", "two_calls") and "<|channel|>" in template:
        return False
    return "tools" not in request or "tools" in template


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("templates", nargs="?", type=Path, default=HERE / "templates")
    parser.add_argument("--train", action="store_true", help="make the test tokenizers anew")
    arguments = parser.parse_args()
    files = [HERE / "tokenizer_bytes.json", HERE / "tokenizer_pieces.json"]
    if arguments.train:
        for file, byte_level in zip(files, [True, False], strict=True):
            train(byte_level).save(str(file), pretty=False)
    tokenizers = [
        PreTrainedTokenizerFast(tokenizer_file=str(file), bos_token="<s>", eos_token="</s>")
        for file in files
    ]
    conversations = json.loads((HERE / "conversations.json").read_text())
    rows = []
    with patch("transformers.utils.chat_template_utils.datetime") as clock:
        clock.now.return_value = NOW
        for file in sorted(arguments.templates.glob("*.jinja")):
            template = file.read_text()
            for name, request in conversations.items():
                if applies(template, name, request):
                    rows.append(
                        json.dumps([file.name, name, expect(template, request, tokenizers)])
                    )
    (arguments.templates / "expected.json").write_text("[\n" + ",\n".join(rows) + "\n]\n")


if __name__ == "__main__":
    main()
