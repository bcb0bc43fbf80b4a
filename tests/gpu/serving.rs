//! Tenants on the emulated device: what they are told, what they get, and how it is confined.

use std::{fs, process::Command, time::Duration};

use anchorite_client::Error;
use anchorite_loader::testing::{random_model, tiny_adapter, tiny_config};
use anchorite_protocol::{Device, Isolation, WeightPlacement};
use anchorite_verify::Refusal;
use serde_json::{Value, json};

use crate::{
    machine::{GIB, GPU, Machine, assert_no_boot, open_nodes},
    support::{
        PROGRAM, Rig, ask, cached, call, choices, processes, prompt, stream, text, until,
        use_other_routes, with,
    },
};

const WARM: &str = "wipe_delay = '1m'";

fn first_logprob(reply: &Value) -> f64 {
    reply["choices"][0]["logprobs"]["content"][0]["logprob"].as_f64().unwrap()
}

#[tokio::test]
#[ignore = "needs the emulator"]
async fn two_tenants_chat_on_the_attested_gpu_each_in_its_own_context() {
    let rig = Machine { tenants: &[WARM; 2], ..Machine::default() }.start();
    rig.edit_policy("\nrequired = false", "\nrequired = true");
    let boot = rig.attested(0).await.unwrap().boot().clone();
    let claims = boot.claims();
    assert_eq!(
        (claims.device, claims.weight_placement, claims.isolation),
        (Device::Cuda, WeightPlacement::Private, Isolation::Process)
    );
    assert!(claims.gpu.is_some() && boot.attestation().evidence.gpu.is_some());

    let (request, clients) = (prompt("the same words from both", 6), [0, 1].map(|n| rig.client(n)));
    let (first, second) = tokio::join!(ask(&clients[0], &request), ask(&clients[1], &request));
    assert_eq!(first["choices"], second["choices"]);
    assert_eq!((cached(&first), cached(&second)), (0, 0));
    let on_cpu = ask(&Rig::new("").client(0), &request).await;
    assert!((first_logprob(&first) - first_logprob(&on_cpu)).abs() < 0.1, "{first} {on_cpu}");

    let has_cuda =
        |pid| fs::read_to_string(format!("/proc/{pid}/maps")).unwrap().contains("libcuda");
    // A spare may be in the middle of its start.
    for process in processes::family(rig.pid()).iter().filter(|it| !it.command.ends_with("spare")) {
        let on_gpu = ["engine", "probe"].contains(&process.command.split(' ').nth(1).unwrap());
        // Only root can look into the supervisor, which is in no namespace of its own.
        if on_gpu || rustix::process::geteuid().is_root() {
            assert_eq!(has_cuda(process.pid), on_gpu, "{}", process.command);
            assert_eq!(open_nodes(process.pid).len(), if on_gpu { 3 } else { 0 });
        }
    }
    assert_ne!(rig.process("engine", Some(0)).unwrap(), rig.process("engine", Some(1)).unwrap());
}

#[tokio::test]
#[ignore = "needs the emulator"]
async fn two_chat_models_run_on_the_gpu_and_encoders_on_the_cpu_beside_it() {
    let mut rig = Machine { tenants: &[WARM], ..Machine::default() }.prepare();
    rig.add_model("other", &random_model(&tiny_config(), 9, "BF16", 1));
    rig.add_encoders();
    rig.start();
    let client = rig.client(0);
    let other = ask(&client, &with(prompt("hi", 2), json!({"model": "other"}))).await;
    assert_ne!(other["choices"], ask(&client, &prompt("hi", 2)).await["choices"]);
    use_other_routes(&client, "high water").await;
    let engines = processes::family(rig.pid())
        .into_iter()
        .filter(|it| it.command.contains(" engine ") && !it.command.ends_with("spare"));
    let mut nodes: Vec<_> = engines.map(|engine| open_nodes(engine.pid).len()).collect();
    nodes.sort();
    assert_eq!(nodes, [0, 0, 3, 3]);
}

#[tokio::test]
#[ignore = "needs the emulator"]
async fn kv_is_sealed_off_the_device_and_restored_after_a_restart() {
    let mut rig = Machine { tenants: &["", ""], ..Machine::default() }.start();
    let request = prompt(&"a long story ".repeat(6), 4);
    let cold = ask(&rig.client(0), &request).await;
    until("blocks are stored", || rig.stored().len() >= 5).await;
    rig.restart().await;
    let warm = ask(&rig.client(0), &request).await;
    assert!(cached(&cold) == 0 && cached(&warm) >= 80, "{warm}");
    assert!((first_logprob(&cold) - first_logprob(&warm)).abs() < 0.05);
    assert_eq!(cached(&ask(&rig.client(1), &request).await), 0, "the control");
}

#[tokio::test]
#[ignore = "needs the emulator"]
async fn pooled_tenants_share_one_context_and_no_cache() {
    let tenants = &["isolation = 'pooled'\nwipe_delay = '1m'"; 2];
    let settings = "max_pooled = 2";
    let rig = Machine { settings, tenants, emulator: "contexts 2", ..Machine::default() }.start();
    rig.accept_pooled();
    let (request, clients) = (prompt("words to cache", 4), [0, 1].map(|n| rig.client(n)));
    assert_eq!(cached(&ask(&clients[0], &request).await), 0);
    let (again, other) = tokio::join!(ask(&clients[0], &request), ask(&clients[1], &request));
    assert!(cached(&again) > 0 && cached(&other) == 0);
    assert!(rig.process("engine", None).is_some() && rig.process("engine", Some(0)).is_none());
}

#[tokio::test]
#[ignore = "needs the emulator"]
async fn a_gpu_without_evidence_takes_the_consent_of_operator_and_tenant() {
    let emulator = &format!("device {} {} DEV/nvidia1", GPU.replace("01", "02"), 80 * GIB);
    let another = Machine { tenants: &[""], emulator, nvml: "FIRST=1", ..Machine::default() };
    another.assert_no_boot("but the GPU that attests is");

    let rig = Machine { settings: "attest_gpu = false", ..another }.start();
    let Err(Error::Refused(why)) = rig.attested(0).await else { panic!("it was accepted") };
    assert!(matches!(why.refusals()[..], [Refusal::GpuMissing(_)]));
    rig.edit_policy("\nallow_unattested = false", "\nallow_unattested = true");
    ask(&rig.client(0), &prompt("hi", 1)).await;
}

#[test]
#[ignore = "needs the emulator"]
fn a_gpu_that_cannot_serve_fails_the_boot_with_its_cause() {
    for (emulator, cause) in [
        ("capability 8 0".into(), "sm_80"),
        // The step that the trial engine takes behind the last filter.
        ("fault_launch 3".into(), "ILLEGAL_ADDRESS"),
        (format!("device {GPU} {GIB}"), "MiB of GPU memory"),
        // The sandbox keeps a second GPU's node from the driver.
        (format!("device {GPU} {} DEV/nvidia1", 80 * GIB), "NO_DEVICE"),
    ] {
        Machine { emulator: &emulator, ..Machine::default() }.assert_no_boot(cause);
    }
    for (missing, cause) in
        [("lib/libcublasLt.so.13", "cuBLASLt"), ("dev/nvidia-uvm", "nvidia-modprobe")]
    {
        let rig = Machine::default().prepare();
        fs::remove_file(rig.path(missing)).unwrap();
        assert_no_boot(&rig, cause);
    }
    let old = Machine::default().prepare();
    fs::write(old.path("old.c"), "long cublasLtGetVersion(void) { return 120800; }").unwrap();
    let mut compile = Command::new("cc");
    compile
        .args(["-shared", "-fPIC", "old.c", "-o", "lib/libcublasLt.so.13"])
        .current_dir(&old.folder);
    assert!(compile.status().unwrap().success());
    assert_no_boot(&old, "version 120800");

    // Under the name that a toolkit gives it, the same file shadows nothing.
    let mut rig = Machine::default().prepare();
    fs::copy(old.path("lib/libcublasLt.so.13"), rig.path("lib/libcublasLt.so")).unwrap();
    fs::copy(old.path("lib/libcublasLt.so.13"), rig.path("lib/libcuda.so")).unwrap();
    rig.start();
}

#[tokio::test]
#[ignore = "needs the emulator"]
async fn the_operator_is_told_why_an_engine_could_not_start() {
    // The probe keeps the only context.
    let rig = Machine { tenants: &[""], emulator: "contexts 1", ..Machine::default() }.start();
    assert_eq!(call(&rig.client(0), &prompt("hi", 1)).await.0, 503);
    let has_cause = |line: &str| line.contains("CUDA_ERROR") && line.contains("[gpu_start_failed]");
    until("the log says so", || rig.log().lines().any(has_cause)).await;
}

#[tokio::test]
#[ignore = "needs the emulator"]
async fn an_engine_whose_context_faults_is_replaced_and_its_neighbour_goes_on() {
    // The tiny model's token for `~`.
    let emulator = &format!("fault_token {}", 3 + b'~');
    let rig = Machine { tenants: &[WARM; 2], emulator, ..Machine::default() }.start();
    let (victim, neighbour) = (rig.client(0), rig.client(1));
    let harmless = |tokens| {
        let only_a = json!({"logit_bias": {(3 + b'a').to_string(): 100}, "logprobs": false});
        crate::support::with(prompt("hi", tokens), only_a)
    };
    let before = ask(&victim, &harmless(2)).await;
    let running = stream(&neighbour, &harmless(60)).await;
    let engines = || [0, 1].map(|tenant| rig.process("engine", Some(tenant)).unwrap());
    let old = engines();

    let (status, reply) = call(&victim, &prompt("~", 1)).await;
    assert_eq!((status, &reply["error"]["code"]), (503, &json!("engine_failed")));
    assert_eq!(ask(&victim, &harmless(2)).await["choices"], before["choices"]);
    assert!(choices(running).await.unwrap().len() >= 60);
    assert!(engines()[0] != old[0] && engines()[1] == old[1]);
}

#[tokio::test]
#[ignore = "needs the emulator"]
async fn every_thread_of_an_engine_has_the_second_filter_and_a_cell_has_no_gpu() {
    let rig = Machine { tenants: &[WARM], ..Machine::default() }.start();
    ask(&rig.client(0), &prompt("hi", 1)).await;
    let [engine, cell] = ["engine", "cell"].map(|role| rig.process(role, Some(0)).unwrap());
    let filters = |pid: u32| -> Vec<u32> {
        let threads = fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten();
        let count = |status: String| {
            status.lines().find_map(|line| line.strip_prefix("Seccomp_filters:\t")?.parse().ok())
        };
        threads.filter_map(|it| count(fs::read_to_string(it.path().join("status")).ok()?)).collect()
    };
    let (of_engine, of_cell) = (filters(engine), filters(cell)[0]);
    assert!(of_engine.len() > 2 && of_engine.iter().all(|&count| count == of_cell + 1));
    assert_eq!(fs::read(format!("/proc/{cell}/environ")).unwrap(), b"");

    if rig.ready["sandbox"].as_array().unwrap().contains(&json!("namespaces")) {
        let sees = |pid, name| {
            let path = rig.path(name).display().to_string();
            fs::exists(format!("/proc/{pid}/root{path}")).unwrap()
        };
        let names = ["dev/nvidia0", "lib/libcuda.so.1", "dev/nvidia1", "0.key"];
        assert_eq!(names.map(|name| sees(engine, name)), [true, true, false, false]);
        assert_eq!(names.map(|name| sees(cell, name)), [false; 4]);
    }
}

#[tokio::test]
#[ignore = "needs the emulator"]
async fn an_engine_that_is_slow_to_start_is_not_taken_for_hung() {
    let rig =
        Machine { settings: "timers.hang = '2s'", tenants: &[""], ..Machine::default() }.start();
    // The driver reads this as it starts, and now waits for a writer.
    let path = rig.path("lib/emulator.conf");
    let settings = fs::read(&path).unwrap();
    fs::remove_file(&path).unwrap();
    assert!(Command::new("mkfifo").arg(&path).status().unwrap().success());
    let release = async {
        until("the engine starts", || rig.process("engine", Some(0)).is_some()).await;
        tokio::time::sleep(Duration::from_secs(5)).await;
        assert!(rig.process("engine", Some(0)).is_some());
        fs::write(&path, settings).unwrap();
    };
    let (client, request) = (rig.client(0), prompt("hi", 1));
    tokio::join!(ask(&client, &request), release);
}

#[test]
#[ignore = "needs the emulator"]
fn the_demo_and_the_benchmark_run_on_cuda() {
    let rig = Machine { emulator: &format!("device {GPU} {}", 80 * GIB), ..Machine::default() };
    let rig = rig.prepare();
    let run = |arguments: &str| {
        let mut command = Command::new(PROGRAM);
        command.args(arguments.split(' ')).args(["--model", "tiny", "--device", "cuda"]);
        let command = command.current_dir(&rig.folder).env("LD_LIBRARY_PATH", rig.path("lib"));
        let output = command.output().unwrap();
        assert!(output.status.success(), "{}", text(&output.stderr));
        assert!(text(&output.stderr).contains("the GPU is not attested"));
        text(&output.stdout)
    };
    assert!(run("demo --once --tenants 1").contains("the GPU is not attested"));
    let bench = "bench --shared-weights --rounds 1 --prompt-tokens 8 --max-tokens 2 --json";
    let figures: Value = serde_json::from_str(&run(bench)).unwrap();
    assert!(figures["output_tokens_per_second"][0].as_f64().unwrap() > 0.0);
}

#[tokio::test]
#[ignore = "needs the emulator"]
async fn an_adapter_runs_on_the_gpu_as_on_the_cpu_once_the_operator_has_given_it_room() {
    let rig =
        Machine { tenants: &["quota.adapter_memory = '1MiB'", ""], ..Machine::default() }.start();
    tiny_adapter(8, 1).write(rig.path("tuned")).unwrap();
    let request = with(prompt("high water", 6), json!({"model": "tuned"}));
    let tuned = async |client: std::sync::Arc<anchorite_client::Client>| {
        client
            .add_adapter("tuned", anchorite_client::Adapter::open(rig.path("tuned")).unwrap())
            .unwrap();
        call(&client, &request).await
    };
    let (on_gpu, on_cpu) = (tuned(rig.client(0)).await.1, tuned(Rig::new("").client(0)).await.1);
    assert!((first_logprob(&on_gpu) - first_logprob(&on_cpu)).abs() < 0.05, "{on_gpu} {on_cpu}");
    let base = ask(&rig.client(0), &prompt("high water", 6)).await;
    assert!((first_logprob(&on_gpu) - first_logprob(&base)).abs() > 0.05, "the control: {base}");
    let (status, refusal) = tuned(rig.client(1)).await;
    assert!(status == 413 && refusal.to_string().contains("`adapter_memory` is 0"), "{refusal}");
}
