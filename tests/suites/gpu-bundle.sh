# shellcheck shell=bash
# builds target/gpu-bundle.tar.gz, the hardware suite for a machine without Rust or a network

source tests/gpu/bundle.sh

kernels/emulator/build fast "$SCRATCH/fast"
bundle target/gpu-bundle.tar.gz "$SCRATCH/fast" --release
