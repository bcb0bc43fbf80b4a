# shellcheck shell=bash
# credentials from a root in SoftHSM, and single sign-on with a real OpenID provider

debian_tools softhsm softhsm2 libsofthsm2 opensc
node_tools
export OIDC_PROVIDER=$TOOLS/node/tests/clients/oidc_provider.mjs
export SOFTHSM=$TOOLS/softhsm/usr/lib/x86_64-linux-gnu/softhsm/libsofthsm2.so
export SOFTHSM2_CONF=$SCRATCH/softhsm2.conf ANCHORITE_PKCS11_PIN=246810
mkdir "$SCRATCH/tokens"
echo "directories.tokendir = $SCRATCH/tokens" >"$SOFTHSM2_CONF"
"$TOOLS/softhsm/usr/bin/softhsm2-util" --module "$SOFTHSM" --init-token --free --label test \
    --pin "$ANCHORITE_PKCS11_PIN" --so-pin 135791 >/dev/null

# SoftHSM's files do not bear a key being made while another process reads them.
cargo test --test e2e -- --include-ignored --test-threads 1 organisation::

echo "Another program finds that no root has ever left the token"
LD_LIBRARY_PATH=$TOOLS/softhsm/usr/lib/x86_64-linux-gnu "$TOOLS/softhsm/usr/bin/pkcs11-tool" --module "$SOFTHSM" \
    --token-label test --login --pin env:ANCHORITE_PKCS11_PIN --list-objects --type privkey >"$SCRATCH/keys"
[[ $(grep --count 'always sensitive, never extractable' "$SCRATCH/keys") == $(grep --count '^Private Key' "$SCRATCH/keys") ]]
grep --quiet '^Private Key' "$SCRATCH/keys"

echo "A wrong PIN and a wrong token are named"
keygen=("$ANCHORITE" keygen --out "$SCRATCH/root.key" --pkcs11-module "$SOFTHSM" --pkcs11-token)
[[ $(ANCHORITE_PKCS11_PIN=000000 "${keygen[@]}" test 2>&1) == *'refused the PIN'* ]]
[[ $("${keygen[@]}" other 2>&1) == *'no token labelled "other"'* ]]
