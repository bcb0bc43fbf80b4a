# shellcheck shell=bash
# `compat`, `install`, `vm`, `reproducible` and `nvidia-modules`, a soak of 200 tenants for ten minutes, then five minutes of each fuzz target

tests/run compat install vm reproducible nvidia-modules
cargo build --release
python3 tests/benches/soak.py
tests/fuzz/run 300
