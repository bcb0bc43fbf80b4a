# shellcheck shell=bash
# For the suites that build an image. Call `build` and then `image_inputs` first.

export ANCHORITE_IMAGE_CACHE=${ANCHORITE_IMAGE_CACHE:-$TOOLS/image}
# A dropped pin should be noticed here, and not covered up.
export ANCHORITE_DEBIAN_SNAPSHOT=${ANCHORITE_DEBIAN_SNAPSHOT:-none}

# Downloads the pinned packages. If Debian has dropped some, the suite goes on with a temporary lock.
# Its arguments go to `image lock`.
# shellcheck disable=SC2120
image_inputs() {
    local outcome
    outcome=$("$ANCHORITE" image fetch --json) && return
    [[ $outcome == *'"outcome":"stale"'* ]] || return 1
    cat >&2 <<'WARNING'
********************************************************************************
* images/image.lock IS STALE. This suite now tests the packages that Debian
* offers today, which are NOT the pinned ones and give another measurement.
* Run `anchorite image lock`, and commit the result.
********************************************************************************
WARNING
    export ANCHORITE_IMAGE_LOCK=$SCRATCH/refreshed.lock
    "$ANCHORITE" image lock "$@" >/dev/null
}

# The guest's program from the dev profile, which saves building all its crates again for release.
DEV_PROGRAM=target/debug/anchorite-enclave
# With an example, cargo picks the features that `cargo test` does.
build_dev_program() { cargo build --quiet --bin "${DEV_PROGRAM##*/}" --example gpu-hardware; }

# Builds a small GPU flavour in the folder $1, from stand-ins for NVIDIA's files.
# Further arguments go to `image build`.
stand_in_gpu_image() {
    local out=$1 files=$SCRATCH/nvidia
    shift
    [[ -d $files ]] || python3 tests/image/stand_in_driver.py "$files"
    "$ANCHORITE" image build --out "$out" "$@" \
        --driver "$files/driver.run" --driver-sha256 "$(sha256_of "$files/driver.run")" \
        --cublas "$files/cublas.whl" --cublas-sha256 "$(sha256_of "$files/cublas.whl")"
}

# Unpacks into the folder $1 what the controls boot: Debian's own `vmlinuz` and generic `OVMF.fd`.
stock_files() {
    local package
    for package in $(grep -E '"(ovmf-generic|linux-image-[^"]*)"' "${ANCHORITE_IMAGE_LOCK:-images/image.lock}" |
        grep -oE '[0-9a-f]{64}'); do
        dpkg-deb --extract "$ANCHORITE_IMAGE_CACHE/packages/$package.deb" "$SCRATCH/stock-packages"
    done
    mkdir -p "$1"
    cp "$SCRATCH"/stock-packages/boot/vmlinuz-* "$1/vmlinuz"
    cp "$SCRATCH/stock-packages/usr/share/ovmf/OVMF.fd" "$1"
}

# Runs a command with the independent tools that judge an image, installed if need be.
judge() {
    local judges=$TOOLS/image-judges
    debian_tools image-judges swtpm cryptsetup-bin osslsigncode erofs-utils >&2
    LD_LIBRARY_PATH=$judges/usr/lib/x86_64-linux-gnu:$judges/lib/x86_64-linux-gnu:$judges/usr/lib/x86_64-linux-gnu/swtpm \
        PATH=$TOOLS/image-python/bin:$judges/usr/bin:$judges/usr/sbin:$judges/sbin:$PATH "$@"
}

sha256_of() { sha256sum "$1" | cut -d ' ' -f 1; }

image_python() {
    [[ -d $TOOLS/image-python ]] || python3 -m venv "$TOOLS/image-python"
    "$TOOLS/image-python/bin/pip" install --quiet -r tests/image/requirements.txt
}

# Checks each image's bill of materials against CycloneDX's schema. Call `image_python` first.
valid_bills() {
    "$TOOLS/image-python/bin/python" - "$@" <<'PYTHON'
import sys
from cyclonedx.schema import SchemaVersion
from cyclonedx.validation.json import JsonStrictValidator

faults = JsonStrictValidator(SchemaVersion.V1_6).validate_str
for folder in sys.argv[1:]:
    bill = open(f"{folder}/sbom.cdx.json").read()
    assert not faults(bill), faults(bill)
    assert "pkg:deb/debian/linux-source" in bill and faults(bill.replace("SHA-256", "SHA-257"))
PYTHON
}
