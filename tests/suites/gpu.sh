# shellcheck shell=bash
# a real GPU: runs the bundle of `gpu-bundle` (ONLY=basics or serving; REHEARSE=1: the emulator)

source tests/gpu/bundle.sh

archive=target/gpu-bundle.tar.gz arguments=(${ONLY:+--only "$ONLY"} ${BASELINE:+--baseline "$BASELINE"})
if [[ -n ${REHEARSE:-} ]]; then
    archive=$SCRATCH/rehearsal.tar.gz arguments=(--rehearse "${arguments[@]}")
    kernels/emulator/build fast "$SCRATCH/fast"
    bundle "$archive" "$SCRATCH/fast"
elif command -v cargo >/dev/null; then
    source tests/suites/gpu-bundle.sh
elif [[ ! -f $archive ]]; then
    echo "there is no cargo here, and no $archive; run \`tests/run gpu-bundle\` on another machine" >&2
    exit 1
fi
run_bundle "$archive" "${arguments[@]}"
