# shellcheck shell=bash
# what the guest and the tenant's program and packages may link, read from `cargo tree`

# Lists the crates that a package links: each one's name, and the folder of those that are ours.
linked() {
    cargo tree --locked --edges normal --prefix none --package "$@" |
        sed -e "s|($PWD/|(|" -e 's/ v[^ ]*//' -e 's/ (\*)$//' | sort --unique
}

# Fails if the list in a file has a line that matches a pattern.
lacks() {
    [[ -s $SCRATCH/$1 ]] || { echo "no crates are listed for $1" >&2; return 1; }
    if grep --extended-regexp "$2" "$SCRATCH/$1" >&2; then
        echo "$1 links the crates above, which are across a trust boundary" >&2
        return 1
    fi
}

# Of attestation/, the guest takes only the small, pure crates that it shares with the tenant.
not_for_the_guest=('\((host|images|tests)/' '^anchorite-simulator ' '^toml$'
    '^anchorite-(verify|client|tenant|bindings|files|models) ')
# aws-lc-rs is the guest's one cryptography library.
other_cryptography='^(ring|openssl|sha2|p256|p384|rsa|aes|ed25519-dalek)$'
not_for_the_tenant=('\((host|enclave|kernels)/' '^(landlock|seccompiler)$')

linked anchorite-enclave --features cloud,cuda >"$SCRATCH/guest"
for pattern in "${not_for_the_guest[@]}" "$other_cryptography"; do lacks guest "$pattern"; done
grep --quiet --line-regexp aws-lc-rs "$SCRATCH/guest"
# A new crate under attestation/ must be put on one side or the other.
shared=$(sed -n 's|.*(attestation/\(.*\))|\1|p' "$SCRATCH/guest" | xargs)
[[ $shared == "evidence protocol text wipe" ]] || { echo "the guest links: $shared" >&2; exit 1; }

linked anchorite-enclave >"$SCRATCH/cpu-guest"
grep --quiet '^anchorite-cuda ' "$SCRATCH/guest"
grep --quiet '^anchorite-uplink ' "$SCRATCH/guest"
lacks cpu-guest '^(anchorite-(cuda|uplink) |nvml-wrapper$)'

linked anchorite-tenant --package anchorite-python --package anchorite-node >"$SCRATCH/tenant"
for pattern in "${not_for_the_tenant[@]}"; do lacks tenant "$pattern"; done

# The control: `anchorite` has both sides in it, and its tests other cryptography, so every pattern
# must find something there.
linked anchorite --package anchorite-verify --edges dev >"$SCRATCH/everything"
for pattern in "${not_for_the_guest[@]}" "$other_cryptography" "${not_for_the_tenant[@]}"; do
    lacks everything "$pattern" 2>/dev/null && { echo "$pattern matches nothing" >&2; exit 1; }
done

# `cargo test` turns on every feature that any crate asks for, so each must also compile alone.
for features in "" cloud; do cargo clippy --quiet --package anchorite-enclave --features "$features" -- -D warnings; done
cargo clippy --quiet --package anchorite-tenant -- -D warnings
