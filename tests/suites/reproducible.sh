# shellcheck shell=bash
# two cold builds of the committed revision's image and cloud disk, from different folders, are bit-identical

source tests/image/inputs.sh
build
image_inputs
image_python

# The two differ in source folder, cache, cargo's home, umask, time zone, locale and flags.
for side in one another/deeper; do
    mkdir -p "$SCRATCH/$side"/{source,cache,cargo}
    git archive "${REVISION:-HEAD}" | tar -x -m -C "$SCRATCH/$side/source"
    cp -r "$ANCHORITE_IMAGE_CACHE/packages" "$SCRATCH/$side/cache"
done
cp -r "${CARGO_HOME:-$HOME/.cargo}"/{registry,config.toml} "$SCRATCH/another/deeper/cargo" 2>/dev/null || true
both() { "$ANCHORITE" image build "$@" --out "$out/image" && "$ANCHORITE" image build "$@" --out "$out/cloud" --cloud gcp; }
(cd "$SCRATCH/one/source" && out=.. both --cache ../cache) &
first=$!
(
    cd "$SCRATCH/another/deeper" && umask 077 &&
        CARGO_HOME=$PWD/cargo TZ=Asia/Tokyo LC_ALL=C CFLAGS=-march=native RUSTFLAGS=-Ctarget-cpu=native \
            out=. both --source source --cache cache
)
wait "$first"
image=$SCRATCH/one/image
diff -r "$image" "$SCRATCH/another/deeper/image"
diff -r "$SCRATCH"/{one,another/deeper}/cloud
grep -q '"built_from_source": true' "$image/manifest.json"
grep -q 'pkg:cargo/rustls@' "$image/sbom.cdx.json"
valid_bills "$image"
if grep -aq -e "$SCRATCH" -e "$(rustc --print sysroot)" "$image"/*; then
    echo "the image names a folder of this machine" >&2
    exit 1
fi
(cd "$image" && sha256sum -- *)
