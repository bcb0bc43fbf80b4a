# shellcheck shell=bash
# the release archive and `cargo install --git` of the last commit each give a working program

# The two routes share their compiled dependencies. Cargo would also take one's build of our own
# crates for the other's, so those are cleaned before each.
export CARGO_TARGET_DIR=$PWD/target/install
cargo clean --quiet --release --workspace
archive=$(images/release "$SCRATCH/first")
(umask 077 && TZ=Asia/Tokyo images/release "$SCRATCH/second")
diff --recursive "$SCRATCH"/{first,second}
(cd "$SCRATCH/first" && sha256sum --check ./*.sha256)
mkdir "$SCRATCH/archive"
tar --extract --file "$archive" --directory "$SCRATCH/archive" --strip-components 1

cargo clean --quiet --release --workspace
RUSTFLAGS="--remap-path-prefix=${CARGO_HOME:-$HOME/.cargo}=/cargo" \
    cargo install --locked --git "file://$PWD" anchorite --root "$SCRATCH/git"

cp --recursive --dereference "$(ANCHORITE=$SCRATCH/git/bin/anchorite model_folder "$SMALL")" "$SCRATCH/model"
chmod --recursive a+rX "$SCRATCH"
as_user=()
[[ $EUID -ne 0 ]] || as_user=(setpriv --reuid 65534 --regid 65534 --clear-groups)
for route in archive git; do
    home=$SCRATCH/home-$route
    mkdir --mode 777 "$home"
    "${as_user[@]}" env --ignore-environment --chdir "$home" HOME="$home" PATH="$SCRATCH/$route/bin" \
        anchorite demo --once --model "$SCRATCH/model"
done

"$SCRATCH/archive/bin/anchorite-tenant" keygen --out "$SCRATCH/tenant.key"
bash -c 'source "$0" && complete -p anchorite' "$SCRATCH/archive/share/bash-completion/completions/anchorite"
python3 -m venv "$SCRATCH/venv"
"$SCRATCH/venv/bin/pip" install --quiet "$SCRATCH"/first/*.whl
npm install --silent --no-audit --no-fund --prefix "$SCRATCH/node" "$SCRATCH"/first/*.tgz
(cd "$SCRATCH/node" && ../venv/bin/python -c 'import anchorite' && node --input-type module --eval 'import "anchorite"')
conda_tool kubernetes-helm 4.2
helm lint --quiet "$SCRATCH/archive/share/anchorite/images/helm/anchorite"
