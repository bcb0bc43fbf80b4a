# shellcheck shell=bash
# real models against Transformers, sentence-transformers and PEFT

build
MODEL_135M=$(model_folder "$SMALL")
MODEL_360M=$(model_folder "$LARGE")
export MODEL_135M MODEL_360M
cargo test --test api --test reference -- --ignored --test-threads 1 reference_prompt smollm2
python3 tests/reference/check_vectors.py "$ANCHORITE"
python3 tests/reference/check_chats.py "$ANCHORITE" ibm-granite/granite-3.1-1b-a400m-instruct
python_tools
python3 tests/reference/check_adapters.py "$ANCHORITE" "$MODEL_135M"
