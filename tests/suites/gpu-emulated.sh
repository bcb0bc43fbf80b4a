# shellcheck shell=bash
# The CUDA backend on an emulated device, under AddressSanitizer

# Prints the path of one of the backend's test programs.
cuda_tests() {
    cargo test --quiet --no-run --message-format=json | python3 -c 'import json, sys
for line in map(json.loads, sys.stdin):
    if line.get("executable") and line["target"]["name"] == sys.argv[1]: print(line["executable"])' "$1"
}

# Runs the checks that match a name, on the emulator in a folder.
sanitised() {
    LD_LIBRARY_PATH=$1 LD_PRELOAD=$(g++ -print-file-name=libasan.so) ASAN_OPTIONS=detect_leaks=0 \
        "$checks" --ignored --test-threads=1 "$2"
}

# Copies the kernels to $SCRATCH/planted, with one text in one file replaced.
plant() {
    rm -rf "$SCRATCH/planted"
    cp -r kernels/cuda/device "$SCRATCH/planted"
    local source
    source=$(<"$SCRATCH/planted/$1")
    [[ $source == *"$2"* ]] || { echo "$1 no longer holds: $2" >&2; return 1; }
    echo "${source/"$2"/"$3"}" >"$SCRATCH/planted/$1"
}

# Says what was caught, if the command fails with the given words.
caught() {
    if "${@:3}" >"$SCRATCH/caught.log" 2>&1 || ! grep -qF "$2" "$SCRATCH/caught.log"; then
        cat "$SCRATCH/caught.log"
        echo "not caught: $1" >&2
        return 1
    fi
    echo "caught: $1"
}

check_planted() {
    kernels/emulator/build checked "$SCRATCH/checked" "$SCRATCH/planted" &&
        sanitised "$SCRATCH/checked" "$1"
}

checks=$(cuda_tests anchorite_cuda)
kernels/emulator/build fast "$SCRATCH/fast"
# One of these waits a minute for a hung device, so they run beside the rest.
EMULATOR=$SCRATCH/fast "$(cuda_tests emulated)" --ignored >"$SCRATCH/staged.log" 2>&1 &
staged=$!
started+=("$staged")

[[ -d $TOOLS/nvrtc ]] || python3 -m venv "$TOOLS/nvrtc"
"$TOOLS/nvrtc/bin/pip" install --quiet -r kernels/cuda/requirements.txt
compile=("$TOOLS/nvrtc/bin/python" kernels/cuda/compile.py --check)
"${compile[@]}"
plant sampling.cuh "KERNEL(sample, 1024, 1)" "KERNEL(sample, 1024, 2)"
caught "a spill" "sample spills" "${compile[@]}" --sources "$SCRATCH/planted"

kernels/emulator/build checked "$SCRATCH/checked"
sanitised "$SCRATCH/checked" checks::

plant rows.cuh "column < engine.hidden" "column <= engine.hidden"
caught "a stale cubin" "not what the sources" "${compile[@]}" --sources "$SCRATCH/planted"
caught "a global overrun" "AddressSanitizer: heap-buffer-overflow" check_planted the_largest_steps
plant attention.cuh "at < count; at += ATTENTION" "at <= count; at += ATTENTION"
caught "a shared overrun" "AddressSanitizer: global-buffer-overflow" check_planted decode_attention
plant attention.cuh "__syncthreads();  // This round's" "//"
caught "a removed barrier" "attention differs from the CPU's" check_planted decode_attention

source tests/gpu/emulated.sh

echo "-- NVIDIA's own libcuda starts in the sandbox"
if ((EUID == 0)) || [[ -n ${CI:-} ]]; then
    compat=$TOOLS/cuda-compat-impl
    [[ -d $compat/cuda-compat ]] || conda_tool cuda-compat-impl 595
    LIBCUDA=$compat/cuda-compat/libcuda.so.1 cargo test --test libcuda -- --ignored
else
    echo "IGNORED: it needs root, to give the engine a uid"
fi

wait "$staged" || { cat "$SCRATCH/staged.log"; exit 1; }
cat "$SCRATCH/staged.log"
