# shellcheck shell=bash
# the guest image: built from source, measured, and booted under QEMU's emulation

# VM_PROFILE=dev boots the guest's program as `cargo test` builds it. VM_TESTS picks tests by name, and
# skips the image's own checks.
if [[ -n ${VM_TESTS:-} ]]; then
    # shellcheck source=tests/image/inputs.sh
    source tests/image/inputs.sh
    build
    image_inputs
else
    # shellcheck source=tests/suites/image.sh
    source tests/suites/image.sh
fi
program=()
if [[ ${VM_PROFILE:-} == dev ]]; then
    build_dev_program
    program=(--program "$DEV_PROGRAM")
fi

export VM_IMAGES=$SCRATCH/vm
"$ANCHORITE" image build --out "$VM_IMAGES/hardware" "${program[@]}"
"$ANCHORITE" image build --out "$VM_IMAGES/simulated" --simulated "${program[@]}"
stand_in_gpu_image "$VM_IMAGES/gpu" "${program[@]}"
"$ANCHORITE" image build --out "$VM_IMAGES/cloud" --cloud gcp --simulated "${program[@]}"
"$ANCHORITE" image build --out "$VM_IMAGES/cloud-hardware" --cloud gcp "${program[@]}"
stand_in_gpu_image "$VM_IMAGES/cloud-gpu" --cloud gcp "${program[@]}"
cc -O1 -o "$SCRATCH/litterer" tests/vm/litterer.c
"$ANCHORITE" image build --out "$VM_IMAGES/litterer" --program "$SCRATCH/litterer"
stock_files "$VM_IMAGES/stock"
[[ -d $SCRATCH/qemu ]] || "$ANCHORITE" image qemu --out "$SCRATCH/qemu"
PATH=$SCRATCH/qemu/bin:$PATH

# Only swtpm gets the judges' libraries.
cat >"$SCRATCH/qemu/bin/swtpm" <<END
#!/bin/sh
LD_LIBRARY_PATH='$(judge printenv LD_LIBRARY_PATH)' exec '$(judge sh -c 'command -v swtpm')' "\$@"
END
chmod +x "$SCRATCH/qemu/bin/swtpm"

cargo test --test vm -- --ignored --test-threads 2 "${VM_TESTS:-}"

if command -v systemd-analyze >/dev/null; then
    sed "s|/usr/local/bin/anchorite|$ANCHORITE|" images/systemd/anchorite.service >"$SCRATCH/anchorite.service"
    # It reports a misspelt setting without failing.
    complaints=$(systemd-analyze verify "$SCRATCH/anchorite.service" 2>&1)
    [[ $complaints != *anchorite.service* ]] || { echo "$complaints" >&2; exit 1; }
fi

echo "-- the module for Google Cloud is valid, which takes no network to tell"
conda_tool opentofu 1.11
conda_tool terraform-provider-google 7.33
plugins=$SCRATCH/plugins/registry.opentofu.org/hashicorp/google/7.33.0/linux_amd64
mkdir -p "$plugins"
find "$TOOLS/terraform-provider-google" -type f -name 'terraform-provider-google*' -executable -exec cp {} "$plugins" \;
cp -r images/gcp "$SCRATCH/module"
tofu() { command tofu -chdir="$SCRATCH/module" "$@"; }
tofu fmt -check -diff
tofu init -backend=false -plugin-dir="$SCRATCH/plugins" >/dev/null
tofu validate
# The control: the provider's own schema is what judges it.
sed -i 's/confidential_instance_type/confidential_kind/' "$SCRATCH"/module/*.tf
if tofu validate >/dev/null 2>&1; then exit 1; fi
