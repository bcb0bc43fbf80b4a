# shellcheck shell=bash
# the Python wheel and the Node tarball, installed outside the checkout, under the official SDKs

# Unlike `cargo test`, this makes the two libraries. It takes the same features, so little else is compiled.
cargo build --quiet --all-targets
python_tools
node_tools
images/packages.py target/debug "$SCRATCH"
export PACKAGES=$SCRATCH/application
cp --recursive tests/packages "$PACKAGES"

python3 -m venv --without-pip "$PACKAGES/venv"
grep --extended-regexp '^(openai|anthropic)==' tests/clients/requirements.txt |
    xargs pip --python "$PACKAGES/venv/bin/python" install --quiet --no-compile "$SCRATCH"/anchorite-*.whl
npm install --silent --no-audit --no-fund --prefix "$PACKAGES" "$SCRATCH"/anchorite-*.tgz

echo "Each application passes against the types that were installed"
(cd "$PACKAGES" && mypy --strict --python-executable venv/bin/python application.py)
"$TOOLS/node/node_modules/.bin/tsc" --project "$PACKAGES"

cargo test --test e2e -- --ignored packages::
