# shellcheck shell=bash
# Packs all that the hardware suite needs into one archive.

# Runs a cargo command, and copies the programs that the bundle needs of it into a folder.
add_programs() {
    cargo "${@:2}" --quiet --message-format=json-render-diagnostics | python3 -c 'import json, subprocess, sys
names = {("anchorite", False): "anchorite", ("gpu-hardware", False): "gpu-hardware", ("anchorite_cuda", True): "cuda-checks"}
for line in map(json.loads, sys.stdin):
    if line.get("executable") and (name := names.get((line["target"]["name"], line["profile"]["test"]))):
        subprocess.run(["strip", "-o", f"{sys.argv[1]}/{name}", line["executable"]], check=True)' "$1"
}

# Copies strace with its libraries, since few GPU machines have it.
add_strace() {
    local strace libraries=$TOOLS/strace/usr/lib/x86_64-linux-gnu
    if ! strace=$(command -v strace); then
        debian_tools strace strace
        strace=$TOOLS/strace/usr/bin/strace
    fi
    mkdir "$1"
    LD_LIBRARY_PATH=$libraries ldd "$strace" | awk '/=> \// && !/libc\.so/ { print $3 }' | xargs cp -t "$1" "$strace"
    cat >"$1/run" <<'END'
#!/bin/sh
here=$(dirname "$0")
exec /lib64/ld-linux-x86-64.so.2 --library-path "$here" "$here/strace" "$@"
END
    chmod +x "$1/run"
}

# usage: bundle ARCHIVE EMULATOR_FOLDER [--release]
bundle() {
    local folder=$SCRATCH/anchorite-gpu
    mkdir -p "$folder/emulator"
    if [[ $# == 2 ]]; then
        # This has all three, and `cargo test` has built it already.
        add_programs "$folder" test --no-run
    else
        add_programs "$folder" build --release --bin anchorite --example gpu-hardware
        add_programs "$folder" test --release --no-run --package anchorite-cuda --lib
    fi
    cp "$2"/libcu{da.so.1,blasLt.so.13} "$folder/emulator"
    cc -shared -fPIC enclave/attester/tests/nvml_stand_in.c -o "$folder/emulator/libnvidia-ml.so.1"
    cp tests/gpu/hardware/{run,with_*.py} "$folder"
    add_strace "$folder/strace"
    chmod -R a+rX "$folder"
    tar -C "$SCRATCH" -c anchorite-gpu | gzip --fast >"$SCRATCH/bundle"
    rm -r "$folder"
    local mebibytes=$(($(stat -c %s "$SCRATCH/bundle") >> 20))
    ((mebibytes < 50)) || { echo "the bundle has $mebibytes MiB, and must stay under 50" >&2; return 1; }
    mv "$SCRATCH/bundle" "$1"
    echo "The bundle is $1 ($mebibytes MiB)."
}

# usage: run_bundle ARCHIVE [ARGUMENTS]
run_bundle() {
    # Engines have uids of their own, and must reach the emulator.
    chmod a+x "$SCRATCH"
    tar -C "$SCRATCH" -xzf "$1"
    echo "${EMULATOR_SETTINGS:-}" >"$SCRATCH/anchorite-gpu/emulator/emulator.conf"
    OUT=${OUT:-$PWD/target} "$SCRATCH/anchorite-gpu/run" "${@:2}"
}
