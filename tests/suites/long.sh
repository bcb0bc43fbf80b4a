# shellcheck shell=bash
# `compat`, `install`, `vm`, `reproducible` and `nvidia-modules`, two larger models against Transformers, a soak of 200 tenants for ten minutes, then five minutes of each fuzz target

tests/run compat install vm reproducible nvidia-modules
cargo build --release
for model in ibm-granite/granite-3.3-2b-instruct HuggingFaceTB/SmolLM3-3B; do
    python3 tests/reference/check_chats.py target/release/anchorite "$model" --tools
done
python3 tests/benches/soak.py
tests/fuzz/run 300
node_tools
FUZZ_SECONDS=300 node --test "$TOOLS/node/tests/page/markdown.test.mjs"
