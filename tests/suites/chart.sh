# shellcheck shell=bash
# the Helm chart and the sidecar on a real Kubernetes API server, and their configs in the real programs

trap 'echo "failed: $BASH_COMMAND" >&2' ERR
build
conda_tool kubernetes-helm 4.2
export HELM_CACHE_HOME=$SCRATCH/helm HELM_CONFIG_HOME=$SCRATCH/helm HELM_DATA_HOME=$SCRATCH/helm
source tests/chart/control_plane.sh
chart=images/helm/anchorite
values=(--values tests/chart/values.yaml)

# The command must fail, and say these words.
refused() {
    local said
    said=$("${@:2}" 2>&1) && { echo "accepted: ${*:2}" >&2; return 1; }
    [[ $said == *"$1"* ]] || { echo "expected \"$1\" in: $said" >&2; return 1; }
}

# Each case has a namespace of its own, which enforces one of the Pod Security levels.
namespace() {
    kubectl create namespace "$1"
    kubectl label namespace "$1" "pod-security.kubernetes.io/enforce=$2"
    wait_for kubectl --namespace "$1" get serviceaccount default
}

strictly() { kubectl --namespace "$1" apply --server-side --validate=strict --filename - "${@:2}"; }
field() { kubectl --namespace "$1" get "$2" --output "jsonpath={$3}" && echo; }
has() { [[ $(field "$1" "$2" "$3") == "$4" ]]; }
config_of() { field "$1" configmap/anchorite '.data.anchorite\.toml'; }
upgrade() { helm upgrade anchorite "$chart" --namespace "$1" --reset-then-reuse-values "${@:2}" >/dev/null; }

deploy() {
    local options=("$chart" --namespace "$1" "${values[@]}" "${@:3}")
    echo "Installing $1"
    namespace "$1" "$2" >/dev/null
    helm lint --strict --quiet "${options[@]}"
    helm template anchorite "${options[@]}" | strictly "$1" --dry-run=server >/dev/null
    helm install anchorite "${options[@]}" >/dev/null
    # A budget counts only pods that were admitted, and that its selector finds.
    wait_for has "$1" pdb/anchorite .status.expectedPods "$(field "$1" statefulset/anchorite .spec.replicas)"
    wait_for has "$1" pdb/anchorite-balancer .status.expectedPods 2
}

helm lint --quiet "$chart" 2>/dev/null
grep --quiet --line-regexp "appVersion: $("$ANCHORITE" --version | cut -d ' ' -f 2)" "$chart/Chart.yaml"
# The guest image is built with one compiler alone.
grep --quiet "/rust:$(sed -n 's/^rustc = "\(.*\)"/\1/p' images/image.toml)-" images/container/appliance.Containerfile
deploy simulated restricted --set platform=simulated,secrets.simulator=simulator
deploy snp restricted --values tests/chart/everything.yaml
deploy tdx privileged --set platform=tdx,quoteServiceGroup=998
has tdx statefulset/anchorite .spec.template.spec.securityContext.supplementalGroups '[998]'
deploy tdx-vsock restricted --set platform=tdx,config.vm.quote_service=vsock:2:4050,seccompProfile=vsock.json
has tdx-vsock statefulset/anchorite .spec.template.spec.securityContext.seccompProfile.type Localhost
deploy gpu privileged --set devices.gpu=nvidia.com/GH100_H100_PCIE
namespace sidecar restricted >/dev/null
strictly sidecar <images/container/sidecar.yaml
wait_for has sidecar deployment/application .status.replicas 1

echo "The API server refuses spoiled manifests"
spoiled() { helm template spoiled "$chart" --namespace snp "${values[@]}" | sed "$1" | strictly snp --dry-run=server; }
spoiled '' >/dev/null
refused 'field not declared' spoiled 's/readinessProbe/readynessProbe/'
refused 'must be between 1 and 65535' spoiled 's/containerPort: 9464/containerPort: 94640/'
refused 'violates PodSecurity' kubectl --namespace snp run unconfined --image none

echo "Mistakes in the values are named"
key=$(printf '%064d' 0 | tr 0 a)
while read -r setting words; do
    refused "$words" helm template "$chart" "${values[@]}" --set "$setting"
done <<END
image= set \`image\`
config.model= set \`config.model\`
platform=sev 'snp', 'tdx', 'simulated'
replica=3 'replica' not allowed
replicas=17 more than \`balancer.slots\`
platform=simulated set \`secrets.simulator\`
config.store.s3.bucket=b needs \`secrets.s3\`
config.vm.vcpus=8 remove \`config.vm.vcpus\`
config.tenant[0].name=a remove \`config.tenant\`
config.quota.weight=101 /config/quota/weight
tenants.acme.public_key=abc /tenants/acme/public_key
tenants.acme.wipe_delay=61m from 1s to 1h
tenants.acme.wipe_delay=500ms from 1s to 1h
tenants.acme.isolaton=mig 'isolaton' not allowed
tenants.a.public_key=$key,tenants.b.public_key=$key \`a\` and \`b\` have the same public key
END

echo "The program takes each config, and plans the right VM"
mkdir "$SCRATCH/image"
touch "$SCRATCH/image"/{firmware.fd,firmware-tdx.fd,vmlinuz,initrd}
printf 'anchorite.gpu=0:0' >"$SCRATCH/image/cmdline"
while read -r release words; do
    config_of "$release" >"$SCRATCH/anchorite.toml"
    read -ra arguments < <(field "$release" pod/anchorite-0 '.spec.containers[0].args[*]' |
        sed "s#/usr/local/share/anchorite/#$SCRATCH/#; s#/etc/anchorite/#$SCRATCH/#
            s/[$](PCI_RESOURCE_NVIDIA_COM_GH100_H100_PCIE)/0000:41:00.0/")
    "$ANCHORITE" "${arguments[@]}" --dry-run | grep --quiet -- "$words"
done <<END
snp sev-snp-guest
tdx tdx-guest.*/run/tdx-qgs/qgs.socket
tdx-vsock tdx-guest.*vsock
gpu vfio-pci.*0000:41:00.0
END

echo "The schema knows the same keys of a tenant and a quota as the program"
for table in quota:'[quota]' tenant:'[[tenant]]'; do
    printf '%s\nunknown = 1\n' "${table#*:}" >"$SCRATCH/anchorite.toml"
    diff <("$ANCHORITE" serve --config "$SCRATCH/anchorite.toml" 2>&1 | sed -E 's/.*\((.*)\)/\1/; s/, /\n/g' |
        grep --invert-match --line-regexp name) <(python3 -c 'import json, sys
print(*json.load(sys.stdin)["definitions"][sys.argv[1]]["properties"], sep="\n")' "${table%%:*}" <"$chart/values.schema.json")
done

echo "Tenants, quotas and scaling replace no pod, and a setting does"
pods() { kubectl --namespace gpu get statefulsets,deployments --output 'jsonpath={.items[*].spec.template}'; }
before=$(pods)
upgrade gpu --set "tenants.new.public_key=$key,tenants.acme=null,config.quota.weight=3,replicas=3"
[[ $(config_of gpu) == *'quota.weight = 3'*"$key"* && $(config_of gpu) != *acme* && $(pods) == "$before" ]]
upgrade gpu --set config.precision=q4
[[ $(pods) != "$before" ]]

source tests/chart/replica.sh
