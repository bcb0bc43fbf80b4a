# shellcheck shell=bash
# rustfmt, clippy, ruff, mypy, eslint, tsc and shellcheck

cargo fmt --check
# No `mod` line names these files, so cargo does not find them.
rustfmt --check --edition 2024 enclave/loader/src/families/*.rs
cargo clippy --all-targets -- -D warnings
python_tools
ruff check .
ruff format --check .
mypy
node_tools
(cd "$TOOLS/node" && npx eslint --config tests/eslint.config.mjs --max-warnings 0 . && npx tsc --project tests)
git grep -lz --untracked '^#!/usr/bin/env bash' | xargs -0 shellcheck --external-sources tests/suites/*.sh
