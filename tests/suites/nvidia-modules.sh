# shellcheck shell=bash
# NVIDIA's real open modules, as Debian has them, compile for our kernel and load in it

source tests/image/inputs.sh
build
build_dev_program
image_inputs

package=nvidia-open-kernel-source_550.163.01-4~bpo13+1_amd64.deb
/usr/lib/apt/apt-helper -qq -o "APT::Sandbox::User=$(id -un)" download-file \
    "${ANCHORITE_DEBIAN_MIRROR:-http://deb.debian.org}/debian/pool/contrib/n/nvidia-open-gpu-kernel-modules/${package/+/%2b}" \
    "$SCRATCH/$package" SHA256:bd0c0f8b8bcbd786e078aa20e9d3fa964b6159cf3eca1a626984a3fc44557523
dpkg-deb --extract "$SCRATCH/$package" "$SCRATCH/debian"

# The stand-in's libraries, with the real modules in place of its own.
files=$SCRATCH/nvidia
python3 tests/image/stand_in_driver.py "$files"
sh "$files/driver.run" --extract-only --target "$SCRATCH/driver"
rm -r "$SCRATCH/driver/kernel-open"
mkdir "$SCRATCH/driver/kernel-open"
tar -xf "$SCRATCH/debian/usr/src/nvidia-open-kernel.tar.xz" --strip-components=2 -C "$SCRATCH/driver/kernel-open"
# Linux 6.12's updates gave this function one more argument, in Debian's own kernel too.
sed -i 's/NV_GPU_BAR1, requested_size)/NV_GPU_BAR1, requested_size, 0)/' "$SCRATCH/driver/kernel-open/nvidia/nv-pci.c"
tar -cf "$files/real.tar" -C "$SCRATCH/driver" .
"$ANCHORITE" image build --out "$SCRATCH/image" --program "$DEV_PROGRAM" \
    --driver "$files/real.tar" --driver-sha256 "$(sha256_of "$files/real.tar")" \
    --cublas "$files/cublas.whl" --cublas-sha256 "$(sha256_of "$files/cublas.whl")"
# Without the kernel's ciphers it would still compile, with stubs that fail in confidential mode.
grep -aq crypto_alloc_aead "$SCRATCH/image/gpu.img"
grep -aq request_firmware "$SCRATCH/image/gpu.img"

"$ANCHORITE" image qemu --out "$SCRATCH/qemu" >/dev/null
mkdir "$SCRATCH/model"
cp tests/compat/model/* "$SCRATCH/model"
cat >"$SCRATCH/anchorite.toml" <<END
platform = "hardware"
model = "model"
listen = "127.0.0.1:0"
vm = { machine = "emulated", memory = "1GiB", qemu = "qemu/bin/qemu-system-x86_64" }
END
# Every symbol has been found by the time that the driver looks for a card.
"$ANCHORITE" launch --image "$SCRATCH/image" --config "$SCRATCH/anchorite.toml" 2>"$SCRATCH/log" && exit 1
grep "NVIDIA's driver found no GPU" "$SCRATCH/log" || { cat "$SCRATCH/log" >&2; exit 1; }
