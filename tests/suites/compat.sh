# shellcheck shell=bash
# the release and this tree as each other's client and appliance, and the library crates' public items

release=408b9cb
old=$TOOLS/release-$release
if [[ ! -d $old ]]; then
    mkdir -p "$TOOLS" "$SCRATCH/source"
    git archive "$release" | tar -x -m -C "$SCRATCH/source"
    mv "$SCRATCH/source" "$old"
fi
(cd "$old" && cargo build --quiet --release --locked)
build
released=$old/target/release/anchorite

python3 tests/compat/record.py "$released" "$ANCHORITE" "$SCRATCH/old-appliance"
python3 tests/compat/record.py "$ANCHORITE" "$released" "$SCRATCH/new-appliance"
python3 tests/compat/surface.py "$released" "$ANCHORITE" "$SCRATCH"/{old,new}-appliance

checker=$TOOLS/semver-checks
[[ -d $checker/bin ]] ||
    cargo install --quiet --locked --debug --root "$checker" cargo-semver-checks@0.51.0
check() { "$checker/bin/cargo-semver-checks" semver-checks --release-type minor "$@"; }

# The checker takes an item that another crate defines for a missing one. So it gets a copy of this
# tree in which anchorite-evidence is a private module of the verifier.
merged=$TOOLS/merged-source
mkdir -p "$merged"
find "$merged" -mindepth 1 -maxdepth 1 ! -name target -exec rm -rf {} +
git ls-files -z --cached --others --exclude-standard | xargs -0 cp --parents --target-directory "$merged"
(
    cd "$merged/attestation" || exit
    cp -r evidence/src verify/src/formats
    mv verify/src/formats/{lib,mod}.rs
    find verify/src/formats -name '*.rs' -exec sed -i 's/\bcrate::/anchorite_evidence::/' {} +
    find verify/src -name '*.rs' -exec sed -i 's/anchorite_evidence::/crate::formats::/' {} +
    echo 'mod formats;' >>verify/src/lib.rs
    sed -i 's/^anchorite-evidence.*/humantime.workspace = true\nserde_bytes.workspace = true/' verify/Cargo.toml
)
check --manifest-path "$merged/Cargo.toml" --baseline-root "$old" --package=anchorite-{client,protocol,verify,text}

# The control: taken the other way round, what has been added since is a removal.
check --manifest-path "$old/Cargo.toml" --baseline-root . --package anchorite-protocol \
    >"$SCRATCH/refusal" 2>&1 && exit 1
grep --quiet struct_missing "$SCRATCH/refusal"
