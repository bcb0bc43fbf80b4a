# shellcheck shell=bash
# building and measuring the guest image, judged by independent tools

source tests/image/inputs.sh
build
image_inputs
judge true
image_python

field() { python3 -c 'import json, sys; print(*map(json.load(sys.stdin).get, sys.argv[1:]))' "$@"; }
measured() { "$ANCHORITE" image measure "$image" --vcpus "$1" --vcpu-type "$2" --json | field "${@:3}"; }
same() { [[ -n $1 && $1 == "$2" ]] || { printf 'expected %s\n   found %s\n' "$1" "$2" >&2; return 1; }; }
fails_with() {
    local status=0
    "${@:2}" >"$SCRATCH/failure" 2>&1 || status=$?
    [[ $status == 1 ]] && grep -q "$1" "$SCRATCH/failure" && return
    echo "expected status 1 and \"$1\" from ${*:2}, and got $status:" | cat - "$SCRATCH/failure" >&2
    return 1
}

# Nothing here depends on what init does. This one ends at once, and the VM with it.
echo 'int main(void) { return 0; }' | cc -x c -o "$SCRATCH/init" -
image=$SCRATCH/image
"$ANCHORITE" image build --out "$image" --program "$SCRATCH/init"
fails_with "already exists" "$ANCHORITE" image build --out "$image" --program "$SCRATCH/init"
grep -q '"built_from_source": false' "$image/manifest.json"

# The slowest check goes on beside the others. Our firmware and kernel measure only under TDX, so
# the order of events is judged on Debian's, which share that code.
stock=$SCRATCH/stock
cp -r "$image" "$stock"
stock_files "$stock"
"$ANCHORITE" image qemu --out "$SCRATCH/qemu" >/dev/null
judge timeout 300 swtpm socket --tpm2 --tpmstate "dir=$SCRATCH" --terminate \
    --ctrl "type=unixio,path=$SCRATCH/tpm" --log "file=$SCRATCH/tpm.log,level=20" &
wait_for test -S "$SCRATCH/tpm"
timeout 300 "$SCRATCH/qemu/bin/qemu-system-x86_64" -accel tcg -machine q35 -cpu max -m 1024 \
    -nodefaults -display none -no-reboot -bios "$stock/OVMF.fd" \
    -kernel "$stock/vmlinuz" -initrd "$image/initrd" -append "$(cat "$image/cmdline")" \
    -chardev "socket,id=tpm,path=$SCRATCH/tpm" -tpmdev emulator,id=tpm,chardev=tpm -device tpm-tis,tpmdev=tpm &
boot=$!
started+=("$boot")

echo "-- the SNP digest is that of sev-snp-measure"
for shape in 1,EPYC-v4 2,EPYC-Milan 16,EPYC-Genoa 255,EPYC-Turin; do
    vcpus=${shape%,*} type=${shape#*,}
    same "$(judge sev-snp-measure --mode snp --vcpus "$vcpus" --vcpu-type "$type" --ovmf "$image/firmware.fd" \
        --kernel "$image/vmlinuz" --initrd "$image/initrd" --append "$(cat "$image/cmdline")")" \
        "$(measured "$vcpus" "$type" snp_measurement)"
done

echo "-- a real launch digest and real RTMRs are reproduced"
EVIDENCE_DIR=$(realpath "${EVIDENCE_DIR:?set it to a folder of cases}") cargo test --quiet --test measure -- --ignored

echo "-- the kernel's Authenticode hash is that of osslsigncode"
openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -keyout "$SCRATCH/test.key" -out "$SCRATCH/test.pem" 2>/dev/null
authenticode() {
    rm -f "$SCRATCH/signed"
    judge osslsigncode sign -h sha384 -certs "$SCRATCH/test.pem" -key "$SCRATCH/test.key" -in "$1" -out "$SCRATCH/signed" >/dev/null
    judge osslsigncode verify -CAfile "$SCRATCH/test.pem" -in "$SCRATCH/signed" |
        awk '/^Calculated message digest/ { print tolower($5) }'
}
same "$(authenticode "$image/vmlinuz")" "$(measured 1 EPYC-v4 kernel_authenticode)"

echo "-- the GPU volume passes veritysetup, holds the driver, and is reproducible"
gpu=$SCRATCH/gpu
stand_in_gpu_image "$gpu" --program "$SCRATCH/init"
IFS=: read -r root blocks <<<"$(sed 's/.* anchorite.gpu=//' "$gpu/cmdline")"
verity() {
    judge veritysetup verify "$1" "$1" "$root" --no-superblock --salt - --hash sha256 \
        --data-blocks "$blocks" --hash-offset $((blocks * 4096))
}
verity "$gpu/gpu.img"
sed 's/64-bit cuda/64-bit Cuda/' "$gpu/gpu.img" >"$SCRATCH/changed.img"
if verity "$SCRATCH/changed.img" 2>/dev/null; then same "a refusal" "a changed volume that passes"; fi
volume=$SCRATCH/volume
judge fsck.erofs --extract="$volume" "$gpu/gpu.img" >/dev/null
same "64-bit cuda,64-bit nvidia-ml,stand-in libcublasLt.so.13" \
    "$(cat "$volume"/lib/{libcuda.so,libnvidia-ml.so.1,libcublasLt.so.13} | paste -sd ,)"
same "firmware_class nvidia nvidia_uvm" "$(cd "$volume/modules" && echo * | sed 's/[0-9]*-//g; s/\.ko//g; s/.*ecdsa_generic //')"
grep -q "vermagic=$(field kernel <"$gpu/manifest.json") " "$volume"/modules/*-nvidia.ko
ls "$volume"/{firmware/nvidia/580.0.1/gsp_ga10x.bin,lib/libcrypto.so.3} >/dev/null
(umask 077 && stand_in_gpu_image "$SCRATCH/again" --program "$SCRATCH/init")
diff -r "$gpu" "$SCRATCH/again"
old=$SCRATCH/nvidia/old-driver.tar wheel=$SCRATCH/nvidia/cublas.whl
with_old=("$ANCHORITE" image build --out "$SCRATCH/no" --program "$SCRATCH/init" --driver "$old" --cublas "$wheel")
fails_with "old-driver.tar has SHA-256" "${with_old[@]}" --driver-sha256 "$(sha256_of "$wheel")"
with_old+=(--driver-sha256 "$(sha256_of "$old")")
fails_with "cublas.whl has SHA-256" "${with_old[@]}"
fails_with "needs 580 or later" "${with_old[@]}" --cublas-sha256 "$(sha256_of "$wheel")"

echo "-- a cloud's disks are reproducible, and the firmware's hash of their kernel is osslsigncode's"
cloud=$SCRATCH/cloud
stand_in_gpu_image "$cloud" --program "$SCRATCH/init" --cloud gcp
(umask 077 && TZ=Asia/Tokyo stand_in_gpu_image "$cloud-again" --program "$SCRATCH/init" --cloud gcp)
diff -r "$cloud" "$cloud-again"
same "1073741824 disk.raw" "$(tar -tvf "$cloud/disk.tar.gz" | awk '{ print $3, $6 }')"
same "$(authenticode "$cloud/anchorite.efi")" "$("$ANCHORITE" image measure "$cloud" --json | field kernel_authenticode)"

echo "-- a policy and a release name a cloud's image"
rtmr1=$("$ANCHORITE" image measure "$cloud" --json | field rtmr1)
"$ANCHORITE" policy init --image "$cloud" --rtmr0 "$rtmr1" --any-model --out "$SCRATCH/cloud.toml"
same "$rtmr1" "$(python3 -c 'import sys, tomllib; print(tomllib.load(sys.stdin.buffer)["google"]["images"][0]["rtmr1"])' <"$SCRATCH/cloud.toml")"
"$ANCHORITE" image keygen --out "$SCRATCH/publisher.key"
[[ $("$ANCHORITE" image sign "$cloud" --key "$SCRATCH/publisher.key" --release 1) == *"0000\", rtmr1 = \"$rtmr1"* ]]

echo "-- the pinned compiler takes no program from this machine"
for gcc in "$ANCHORITE_IMAGE_CACHE"/tools-*/usr/bin/x86_64-linux-gnu-gcc-14; do
    for tool in cc1 as ld; do [[ $("$gcc" -print-prog-name=$tool) == "$(realpath "$ANCHORITE_IMAGE_CACHE")"/* ]]; done
done

echo "-- the bills of materials are valid CycloneDX"
valid_bills "$image" "$gpu" "$cloud"

echo "-- the build fails if the TDX firmware has a TPM driver"
swapped=$SCRATCH/swapped
mkdir -p "$swapped"/{DEBIAN,usr/share/ovmf}
chmod 755 "$swapped/DEBIAN"
printf 'Package: swapped\nVersion: 1\nArchitecture: all\nMaintainer: none\nDescription: none\n' >"$swapped/DEBIAN/control"
cp "$stock/OVMF.fd" "$swapped/usr/share/ovmf/OVMF.inteltdx.ms.fd"
dpkg-deb --root-owner-group -Znone --build "$swapped" "$swapped.deb" >/dev/null
hash=$(sha256_of "$swapped.deb")
cp "$swapped.deb" "$ANCHORITE_IMAGE_CACHE/packages/$hash.deb"
sed -E "/\"ovmf-inteltdx\"/s/[0-9a-f]{64}/$hash/" "${ANCHORITE_IMAGE_LOCK:-images/image.lock}" >"$swapped.lock"
fails_with "it has TPM drivers: .*Tcg2Dxe" \
    "$ANCHORITE" image build --lock "$swapped.lock" --out "$SCRATCH/no" --program "$SCRATCH/init"
rm "$ANCHORITE_IMAGE_CACHE/packages/$hash.deb"

echo "-- a stale pin is named, found on a snapshot, or replaced with a warning"
port=$(free_ports 1)
mkdir "$SCRATCH/mock"
python3 -m http.server --bind 127.0.0.1 --directory "$SCRATCH/mock" "$port" >/dev/null 2>&1 &
started+=($!)
wait_for curl --silent "http://127.0.0.1:$port"
(source tests/image/stale_pin.sh)

echo "-- RTMR1 and RTMR2 follow from what Debian's firmware and kernel log to an emulated TPM"
wait "$boot"
same "$(python3 tests/image/tpm_events.py "$SCRATCH/tpm.log")" "$(image=$stock measured 1 EPYC-v4 rtmr1 rtmr2)"
