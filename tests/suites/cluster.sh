# shellcheck shell=bash
# two replicas behind real HAProxy, and the sealed cache on a real S3 server

conda_tool seaweedfs 4.18
debian_tools haproxy haproxy
# Debian's package may need libraries that were unpacked beside it.
libraries=$(find "$TOOLS/haproxy" -name '*.so*' -printf '%h\n' | sort -u | paste -sd:)
export HAPROXY=$TOOLS/haproxy/usr/sbin/haproxy HAPROXY_LIBRARIES=$libraries
LD_LIBRARY_PATH=$libraries "$HAPROXY" -c -dW -f images/haproxy/haproxy.cfg

read -ra ports < <(free_ports 8)
export AWS_ACCESS_KEY_ID=test AWS_SECRET_ACCESS_KEY=test S3_ENDPOINT=http://127.0.0.1:${ports[6]}
weed server -dir "$SCRATCH" -ip 127.0.0.1 -ip.bind 127.0.0.1 -master.telemetry=false \
    -master.volumeSizeLimitMB 64 -volume.max 32 -volume.preStopSeconds 0 \
    -master.port "${ports[0]}" -master.port.grpc "${ports[1]}" \
    -volume.port "${ports[2]}" -volume.port.grpc "${ports[3]}" \
    -filer.port "${ports[4]}" -filer.port.grpc "${ports[5]}" \
    -s3 -s3.port "${ports[6]}" -s3.port.grpc "${ports[7]}" -s3.port.iceberg 0 >"$SCRATCH/weed.log" 2>&1 &
started+=($!)
put=(curl --fail --silent --max-time 20 --aws-sigv4 aws:amz:us-east-1:s3 --user test:test --request PUT
    --header "x-amz-content-sha256: UNSIGNED-PAYLOAD")
wait_for "${put[@]}" "$S3_ENDPOINT/blocks" || { tail "$SCRATCH/weed.log"; exit 1; }
wait_for "${put[@]}" --data ready "$S3_ENDPOINT/blocks/ready"
# Some writes get 500 until it has made the bucket's seven volumes, a quarter of a minute later.
wait_for grep "Registered Volume 7" "$SCRATCH/weed.log"

cargo test --test e2e -- --ignored replicas::cluster:: || { grep "^[EW]" "$SCRATCH/weed.log" | tail -n 30; exit 1; }
cargo test --test e2e -- cache::
cargo test --test wiping
