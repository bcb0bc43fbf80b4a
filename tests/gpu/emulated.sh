# shellcheck shell=bash
# The appliance on the emulated device, and a rehearsal of the hardware suite.

source tests/gpu/bundle.sh

[[ -d $SCRATCH/fast ]] || kernels/emulator/build fast "$SCRATCH/fast"
EMULATOR=$SCRATCH/fast cargo test --test gpu -- --ignored

bundle "$SCRATCH/rehearsal.tar.gz" "$SCRATCH/fast"
OUT=$SCRATCH run_bundle "$SCRATCH/rehearsal.tar.gz" --rehearse
grep -q '"emulated": true' "$SCRATCH/gpu-report.json"
if grep tokens_per_second "$SCRATCH/gpu-report.json"; then
    echo "the rehearsal's report states a speed" >&2
    exit 1
fi

echo "Once more, with a driver that needs a system call which no list allows:"
getppid=110
if EMULATOR_SETTINGS="system_call $getppid" OUT=$SCRATCH run_bundle "$SCRATCH/rehearsal.tar.gz" --rehearse; then
    echo "a run without seccomp passed" >&2
    exit 1
fi
python3 - "$SCRATCH" <<'END'
import json, sys
report = json.load(open(f"{sys.argv[1]}/gpu-report.json"))
checks = report["checks"]
assert report["complete"] and "seccomp" not in report["sandbox_that_served"], report
assert [name for name, check in checks.items() if check["outcome"] == "failed"] == ["sandbox_profile"]
assert "getppid" in checks["sandbox_profile"]["why"], checks["sandbox_profile"]
assert checks["kernels_match_the_cpu"]["outcome"] == "passed"
assert all("prefill_16" in checks[f"speed_{kind}"]["details"] for kind in ("engine", "experts", "quantised"))
assert checks["quantised_experts_agree"]["outcome"] == "passed" and "runs" in checks["speed_private"]["details"]
assert "getppid()" in open(f"{sys.argv[1]}/gpu-trace.txt").read()
END

echo "Once more, with too little time:"
if OUT=$SCRATCH run_bundle "$SCRATCH/rehearsal.tar.gz" --rehearse --deadline 1 >/dev/null; then
    echo "a run that was cut short passed" >&2
    exit 1
fi
grep '"complete": false' "$SCRATCH/gpu-report.json"
