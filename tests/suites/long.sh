# shellcheck shell=bash
# `compat`, `install` and `reproducible`, a soak of 200 tenants for ten minutes, then five minutes of each fuzz target

tests/run compat install reproducible
cargo build --release
python3 benches/soak.py
fuzz/run 300
