# shellcheck shell=bash
# Does the kubelet's work for the simulated release: runs a replica, the balancer and the sidecar
# from the arguments and files that the API server holds, with their paths and ports moved.

debian_tools chart-balancer haproxy dnsmasq-base
export LD_LIBRARY_PATH=$TOOLS/chart-balancer/usr/lib/x86_64-linux-gnu:$TOOLS/chart-balancer/lib/x86_64-linux-gnu
PATH=$TOOLS/chart-balancer/usr/sbin:$PATH
read -r tls monitor front health dns proxy < <(free_ports 6)
pod=$SCRATCH/pod
mkdir -p "$pod"/{etc/{anchorite,simulator,tenant,policy},var/lib/anchorite,tmp}
move_paths() { sed -E "s#([\"=])/(etc|var|tmp)/#\\1$pod/\\2/#"; }

# The guide's way to a simulator's key, a tenant's key and a policy.
"$ANCHORITE" demo --model "$SMALL" --precision q8 --dir "$SCRATCH/demo" --once --json >/dev/null 2>&1
cp "$SCRATCH/demo/simulator.key" "$pod/etc/simulator"
cp "$SCRATCH/demo/policy.toml" "$pod/etc/policy"
public_key=$("$ANCHORITE" keygen --out "$pod/etc/tenant/tenant.key" | grep -oE '[0-9a-f]{64}')

# As the kubelet does, this changes the file by replacing a link to its folder.
mount_config() {
    local folder
    folder=$(mktemp --directory "$pod/etc/anchorite/..XXXXXX")
    config_of simulated | move_paths |
        sed "s/0.0.0.0:8443/127.0.0.1:$tls/; s/0.0.0.0:9464/127.0.0.1:$monitor/" >"$folder/anchorite.toml"
    ln --symbolic "$(basename "$folder")" "$pod/etc/anchorite/..next"
    mv --no-target-directory "$pod/etc/anchorite"/{..next,..data}
}
mount_config
ln --symbolic ..data/anchorite.toml "$pod/etc/anchorite/anchorite.toml"
mapfile -t arguments < <(field simulated pod/anchorite-1 '.spec.containers[0].args[*]' | tr ' ' '\n' | move_paths)
"$ANCHORITE" "${arguments[@]}" &
replica=$!
started+=("$replica")
for probe in startup readiness liveness; do
    path=$(field simulated pod/anchorite-1 ".spec.containers[0].${probe}Probe.httpGet.path")
    wait_for curl --fail "http://127.0.0.1:$monitor$path"
done

field simulated configmap/anchorite-balancer '.data.haproxy\.cfg' >"$SCRATCH/haproxy.cfg"
haproxy -c -dW -f "$SCRATCH/haproxy.cfg"
# Each directive of the config for plain hosts is in the chart's too.
directives() { sed -E 's/ *#.*//; s/^ +//; /^(server |$)/d' "$1" | sort --unique; }
diff /dev/null <(comm -23 <(directives images/haproxy/haproxy.cfg) <(directives "$SCRATCH/haproxy.cfg"))

sed -i -E "s/bind :8443/bind 127.0.0.1:$front/; s/bind :8404/bind 127.0.0.1:$health/; s/:8443/:$tls/
    s/ 9464/ $monitor/; s/parse-resolv-conf/nameserver test 127.0.0.1:$dns/" "$SCRATCH/haproxy.cfg"
haproxy -db -n 100 -f "$SCRATCH/haproxy.cfg" >"$SCRATCH/haproxy.log" 2>&1 &
started+=($!)
balancer_ready=(curl --fail --silent "http://127.0.0.1:$health/readyz")
wait_for curl "http://127.0.0.1:$health/readyz" || { cat "$SCRATCH/haproxy.log"; exit 1; }
refused 503 "${balancer_ready[@]}" --show-error
name=$(field simulated pod/anchorite-1 '.spec.hostname}.{.spec.subdomain').simulated.svc.cluster.local
dnsmasq --no-daemon --conf-file=/dev/null --no-resolv --no-hosts --local=/cluster.local/ --bind-interfaces \
    --listen-address 127.0.0.1 --port "$dns" --host-record "$name,127.0.0.1" 2>"$SCRATCH/dnsmasq.log" &
started+=($!)
wait_for "${balancer_ready[@]}"

echo "A tenant that an upgrade adds is served by the running replica"
mapfile -t arguments < <(field sidecar deployment/application '.spec.template.spec.initContainers[0].args[*]' |
    tr ' ' '\n' | move_paths | sed "s/llm.example.com:8443/127.0.0.1:$front/")
# The endpoint, the key and the policy. The rest are the proxy's own.
verify=("$ANCHORITE" verify "${arguments[@]:0:3}")
refused error "${verify[@]}"
upgrade simulated --set "tenants.new.public_key=$public_key"
mount_config
wait_for "${verify[@]}"

read -ra probe < <(field sidecar deployment/application '.spec.template.spec.initContainers[0].startupProbe.exec.command[*]')
probe=("$ANCHORITE" "${probe[@]:1}" --listen "127.0.0.1:$proxy")
refused error "${probe[@]}"
ANCHORITE_PROXY_KEY=$token "$ANCHORITE" proxy "${arguments[@]}" --listen "127.0.0.1:$proxy" &
started+=($!)
wait_for "${probe[@]}"
curl --fail --silent --show-error "http://127.0.0.1:$proxy/v1/chat/completions" --oauth2-bearer "$token" \
    --json "{\"model\": \"$SMALL\", \"max_tokens\": 2, \"messages\": [{\"role\": \"user\", \"content\": \"Hi\"}]}" |
    grep --quiet '"completion_tokens":2'
"$ANCHORITE" status --config "$pod/etc/anchorite/anchorite.toml"

kill "$replica"
wait "$replica"
test -s "$pod/var/lib/anchorite/usage.jsonl"
# The config's folder is read-only in a pod.
diff <(echo anchorite.toml) <(ls "$pod/etc/anchorite")
