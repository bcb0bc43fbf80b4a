"""Writes vectors.json: what sentence-transformers makes of some texts, in float32.

Needs sentence-transformers: `python tests/reference/make_vectors.py`.
"""

import base64
import json
import struct
from importlib import import_module
from pathlib import Path

# By name, so that checking this file's types does not need either package.
torch = import_module("torch")
library = import_module("sentence_transformers")

EMBEDDERS = [
    "sentence-transformers/all-MiniLM-L6-v2",
    "intfloat/e5-small-v2",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
]
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY = "When is high water at the harbour?"
TEXTS = [
    "High water at the harbour is at six in the evening.",
    "query: Ça coûte 12,50 € à l'ÎLE de Ré, naïvement.",
    "Прилив в гавани начнётся в шесть часов вечера.",
    "Η παλίρροια ανεβαίνει στις έξι. ΟΔΟΣ",
    "港口的涨潮时间是晚上六点。",
    "満潮は午後６時です。ｶﾀｶﾅ ①",
    "항구의 만조는 저녁 여섯 시입니다.",
    "يبلغ المد ذروته في السادسة مساءً.",
    "बंदरगाह पर ज्वार शाम छह बजे आता है।",
    "น้ำขึ้นตอนหกโมงเย็น",
    "  tabs\tand\r\nlines,\u00a0 no\u200bwidth 🌊👩‍🚀 e\u0301 ",
    'fn main() { println!("[SEP] </s> [MASK] <mask>"); }',
    "",
    # Longer than any of the models takes.
    " ".join(f"Berth {number} is free until noon." for number in range(100)),
]


def packed(vector: list[float]) -> str:
    return base64.b64encode(struct.pack(f"<{len(vector)}e", *vector)).decode()


def main() -> None:
    embedders = {
        name: [packed(row) for row in library.SentenceTransformer(name).encode(TEXTS).tolist()]
        for name in EMBEDDERS
    }
    pairs = [(QUERY, text) for text in TEXTS]
    logits = library.CrossEncoder(RERANKER).predict(pairs, activation_fn=torch.nn.Identity())
    expected = {
        "versions": {"torch": torch.__version__, "sentence-transformers": library.__version__},
        "query": QUERY,
        "texts": TEXTS,
        "embedders": embedders,
        "rerankers": {RERANKER: [round(logit, 4) for logit in logits.tolist()]},
    }
    Path(__file__).with_name("vectors.json").write_text(json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    main()
