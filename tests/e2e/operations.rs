//! What an operator does to a running appliance, and all that it gets to see.

use std::{
    fs,
    io::{Read, Write},
    net::{TcpListener, TcpStream},
    os::unix::{fs::PermissionsExt, net::UnixStream},
    path::Path,
    process::{Command, Stdio},
};

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::{direct::Direct, *};

/// Its output if it succeeds, or else its errors.
pub fn operate(rig: &Rig, arguments: &str) -> Result<String, String> {
    let output = anchorite(rig.folder.path(), &format!("{arguments} --config anchorite.toml"));
    if output.status.success() { Ok(text(&output.stdout)) } else { Err(text(&output.stderr)) }
}

fn status(rig: &Rig) -> Value {
    serde_json::from_str(&operate(rig, "status --json").unwrap()).unwrap()
}

fn config(rig: &Rig) -> String {
    fs::read_to_string(rig.path("anchorite.toml")).unwrap()
}

/// Also returns the monitor's port.
fn monitored(settings: &str) -> (Rig, u16) {
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    (Rig::new(&format!("monitor = '127.0.0.1:{port}'\n{settings}")), port)
}

fn get(port: u16, path: &str) -> (u16, String) {
    let (mut socket, mut reply) = (TcpStream::connect(("127.0.0.1", port)).unwrap(), String::new());
    socket.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes()).unwrap();
    socket.read_to_string(&mut reply).unwrap();
    (reply[9..12].parse().unwrap(), reply.split_once("\r\n\r\n").unwrap().1.into())
}

#[tokio::test]
async fn a_tenant_is_added_suspended_and_removed_while_its_neighbour_streams() {
    let rig = Rig::from(Plan { tenants: vec![Some(""), None], ..Plan::default() });
    let mut neighbour = stream(&rig.client(0), &endless()).await;
    let processes = || ["cell", "engine"].map(|role| rig.process(role, Some(0)).unwrap());
    let (before, original) = (processes(), config(&rig));
    let long = prompt(&"a long story ".repeat(40), 2);
    let stores = || {
        rig.path(&format!("blocks/{}", rig.keys(1).tenant_id()))
            .read_dir()
            .map_or(0, Iterator::count)
    };
    assert!(rig.attested(1).await.is_err());

    let added = operate(&rig, &format!("tenant add acme {}", rig.keys(1).public_key())).unwrap();
    assert!(added.contains(&rig.keys(1).tenant_id().to_string()), "{added}");
    let client = rig.client(1);
    ask(&client, &long).await;
    until("its blocks are stored", || stores() > 0).await;

    operate(&rig, "tenant suspend acme").unwrap();
    assert!(rig.attested(1).await.is_err());
    until("its cell ends", || rig.process("cell", Some(1)).is_none()).await;
    let list: Value = serde_json::from_str(&operate(&rig, "tenant list --json").unwrap()).unwrap();
    assert_eq!(
        (&list["tenants"][1]["name"], &list["tenants"][1]["suspended"]),
        (&json!("acme"), &json!(true))
    );

    operate(&rig, "tenant resume acme").unwrap();
    assert!(cached(&ask(&rig.client(1), &long).await) > 0, "its stored cache was kept");

    operate(&rig, "tenant remove acme").unwrap();
    assert!(rig.attested(1).await.is_err());
    assert_eq!(stores(), 0);
    assert_eq!(config(&rig).trim_end(), original.trim_end());
    assert!(neighbour.next().await.unwrap().is_some());
    assert_eq!(processes(), before);
}

#[tokio::test]
async fn a_change_that_the_guest_refuses_is_undone_and_changes_at_once_are_all_kept() {
    let rig = Rig::new("");
    fs::set_permissions(rig.path("anchorite.toml"), PermissionsExt::from_mode(0o640)).unwrap();
    operate(&rig, "tenant remove t1").unwrap();
    let (before, key) = (config(&rig), rig.keys(1).public_key());
    for (arguments, cause) in [
        (format!("tenant add t1 {key} --wipe-delay 9s"), "frozen until the appliance restarts"),
        (format!("tenant add t1 {key} --isolation dedicated"), "must be the only one"),
        (format!("tenant add t0 {key}"), "already a tenant `t0`"),
        ("tenant quota t0 kv_memory=lots".into(), "expected a size"),
        ("tenant quota t0 kv_memory=0".into(), "at least 64KiB"),
        ("tenant quota t0 kv_memory=1".into(), "at least 64KiB"),
        ("tenant suspend t9".into(), "has no tenant `t9`"),
    ] {
        let error = operate(&rig, &arguments).unwrap_err();
        assert!(error.contains(cause), "{error}");
        assert_eq!(config(&rig), before);
    }

    std::thread::scope(|scope| {
        for n in 10..16 {
            let (rig, key) = (&rig, n.to_string().repeat(32));
            scope.spawn(move || operate(rig, &format!("tenant add n{n} {key}")).unwrap());
        }
    });
    assert_eq!(status(&rig)["tenants"].as_array().unwrap().len(), 7);
    let mode = |name| fs::metadata(rig.path(name)).unwrap().permissions().mode() & 0o777;
    assert_eq!(["anchorite.toml", "anchorite.sock"].map(mode), [0o640, 0o600]);
}

#[tokio::test]
async fn a_new_quota_reaches_a_busy_cell_and_status_shows_who_waits() {
    let rig = Rig::from(Plan {
        settings: "max_engines = 1\ntimers.engine_lease = '1h'".into(),
        // With traffic shaping, refusals are counted only once a minute.
        tenants: vec![Some("traffic_shaping = 'none'"), Some("")],
        ..Plan::default()
    });
    let (first, second) = (rig.client(0), rig.client(1));
    let _running = stream(&first, &endless()).await;
    let _waiting = tokio::spawn(async move { ask(&second, &prompt("hi", 1)).await });
    let engines = json!({"size": 1, "leased": 1, "waiting": 1});
    until("status shows both", || {
        let status = status(&rig);
        status["engines"] == engines && status["tenants"][0]["running"] == 1
    })
    .await;
    let table = operate(&rig, "status").unwrap();
    let row = |name| table.lines().find(|line| line.starts_with(name)).unwrap();
    assert!(row("t0").contains("leased") && row("t1").contains("waiting"), "{table}");

    assert_eq!(call(&first, &prompt("hi", 1)).await.0, 200);
    operate(&rig, "tenant quota t0 concurrent_requests=1 queued_requests=0").unwrap();
    eventually("a 429", async || (call(&first, &prompt("hi", 1)).await.0 == 429).then_some(()))
        .await;
    until("it is counted", || status(&rig)["tenants"][0]["refusals"]["over_quota"] == 1).await;
}

#[tokio::test]
async fn a_tenant_resumed_while_it_drains_has_one_cell_and_status_shows_it() {
    let rig = Rig::new("timers.drain = '1h'");
    std::os::unix::fs::symlink("anchorite.toml", rig.path("link.toml")).unwrap();
    let running = stream(&rig.client(0), &endless()).await;
    let old_cell = rig.process("cell", Some(0)).unwrap();
    assert!(anchorite(rig.folder.path(), "tenant suspend t0 --config link.toml").status.success());
    assert_eq!(status(&rig)["tenants"][0]["suspended"], true);
    operate(&rig, "tenant resume t0").unwrap();

    let client = rig.client(0);
    let next = tokio::spawn(async move { stream(&client, &endless()).await });
    until("the drain shows", || status(&rig)["tenants"][0]["running"] == 1).await;
    drop(running);
    let _running = next.await.unwrap();
    assert!(!processes::is_alive(old_cell));
    fs::write(rig.path("anchorite.toml"), "a mistake does not hide the status").unwrap();
    until("the new cell shows", || {
        let tenant = &status(&rig)["tenants"][0];
        tenant["cell"] == true && tenant["engine"] == "leased"
    })
    .await;
}

#[tokio::test]
async fn a_watched_config_is_read_again_and_a_second_appliance_cannot_take_its_socket() {
    let mut rig =
        Rig::from(Plan { settings: "watch = true".into(), tenants: vec![None], ..Plan::default() });
    let second = anchorite(rig.folder.path(), "serve --config anchorite.toml");
    assert!(text(&second.stderr).contains("another appliance is using it"));
    for garbage in [&b"\xff\0\n"[..], b"{\"status\":", &[b'['; 4096]] {
        UnixStream::connect(rig.path("anchorite.sock")).unwrap().write_all(garbage).unwrap();
    }

    rig.plan.tenants[0] = Some("");
    rig.write_config();
    eventually("the tenant is admitted", async || rig.attested(0).await.ok()).await;
    assert_eq!(status(&rig)["phase"], "ready");
    rig.stop(Signal::KILL).await;
    assert!(operate(&rig, "status").unwrap_err().contains("no appliance runs"));
    assert!(!rig.path("anchorite.sock").exists(), "a dead socket is cleared away");
    operate(&rig, "tenant suspend t0").unwrap();
}

#[tokio::test]
async fn readiness_ends_when_a_stop_begins_and_health_does_not() {
    let (rig, port) = monitored("log = 'json'");
    let routes = || ["/readyz", "/healthz", "/other"].map(|path| get(port, path).0);
    assert_eq!(routes(), [200, 200, 404]);
    let _running = stream(&rig.client(0), &endless()).await;
    let _other = stream(&rig.client(1), &endless()).await;
    processes::send(rig.process("engine", Some(1)).unwrap(), Signal::KILL);
    let crashes = "anchorite_events_total{code=\"process_crashed\"} 1\n";
    until("the crash is counted", || get(port, "/metrics").1.contains(crashes)).await;

    processes::send(rig.pid(), Signal::TERM);
    until("it is not ready", || routes() == [503, 200, 404]).await;
    let lines: Vec<Value> =
        rig.log().lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let codes: Vec<_> = lines.iter().map(|line| &line["code"]).collect();
    assert_eq!(codes, ["simulated", "ready", "process_crashed", "stopping"]);
    assert_eq!(lines[2]["tenant"], "t1");
}

#[tokio::test]
#[ignore = "needs promtool: tests/run monitoring"]
async fn promtool_accepts_the_metrics() {
    let (rig, port) = monitored("");
    ask(&rig.client(0), &prompt("hi", 1)).await;
    let accepts = |page: &str| {
        let mut promtool = Command::new("promtool");
        let mut promtool =
            promtool.args(["check", "metrics"]).stdin(Stdio::piped()).spawn().unwrap();
        promtool.stdin.take().unwrap().write_all(page.as_bytes()).unwrap();
        promtool.wait().unwrap().success()
    };
    let page = get(port, "/metrics").1;
    assert!(accepts(&page) && !accepts(&page.replace("_total", "")));
}

fn files_holding(folder: &Path, marker: &str) -> Vec<String> {
    let holders =
        fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).flat_map(|path| {
            if path.is_dir() {
                return files_holding(&path, marker);
            }
            let (name, bytes) = (path.display().to_string(), fs::read(&path).unwrap_or_default());
            let holds =
                name.contains(marker) || memchr::memmem::find(&bytes, marker.as_bytes()).is_some();
            Vec::from_iter(holds.then_some(name))
        });
    holders.collect()
}

#[tokio::test]
async fn what_a_tenant_sends_is_in_no_log_metric_status_or_file() {
    const MARKER: &str = "zq7marker7qz";
    let (mut rig, port) = monitored("log = 'json'\ntimers.usage = '50ms'");
    rig.add_encoders();
    rig.restart().await;
    use_other_routes(&rig.client(0), MARKER).await;
    let (client, said) =
        (rig.client(0), || with(prompt(&MARKER.repeat(20), 40), json!({"ignore_eos": false})));
    let schema = |schema| json!({"response_format": {"type": "json_schema", "json_schema": {"name": MARKER, "schema": schema}}});
    let tool = json!({"type": "function", "function": {"name": MARKER, "description": MARKER}});
    let forced = ask(&client, &with(said(), schema(json!({"const": MARKER})))).await;
    assert!(forced["choices"][0]["message"]["content"].as_str().unwrap().contains(MARKER));
    for (fields, expected) in [
        (json!({"user": MARKER, "stop": MARKER}), 200),
        (json!({"tools": [tool]}), 200),
        (json!({"tools": [tool, tool, MARKER]}), 400),
        (schema(json!({"$ref": MARKER})), 400),
        (schema(json!({"type": "string", "pattern": format!("({MARKER}")})), 400),
        (json!({"messages": [{"role": MARKER, "content": MARKER}]}), 400),
        (json!({"temperature": MARKER}), 400),
        (json!({"model": MARKER}), 404),
    ] {
        assert_eq!(call(&client, &with(said(), fields.clone())).await.0, expected, "{fields}");
    }
    let direct = Direct::to(&rig, 0).await;
    let bearer = format!("Bearer {}", token(&rig.keys(0)));
    for (path, key) in [(CHAT, &*bearer), (CHAT, MARKER), (&format!("/{MARKER}"), &bearer)] {
        let (mut connection, headers) =
            (direct.connect().await, [("authorization", key), (MARKER, MARKER)]);
        assert!(
            connection.send("POST", path, &headers, format!("{{\"{MARKER}")).await.status >= 400
        );
    }
    tokio::io::AsyncWriteExt::write_all(&mut direct.tls().await, MARKER.as_bytes()).await.unwrap();
    TcpStream::connect(("127.0.0.1", rig.port)).unwrap().write_all(MARKER.as_bytes()).unwrap();
    until("blocks are stored", || !rig.stored().is_empty()).await;
    let _crashing =
        stream(&client, &with(endless(), json!({"messages": said()["messages"]}))).await;
    processes::send(rig.process("cell", Some(0)).unwrap(), Signal::ABORT);
    until("the crash is logged", || rig.log().contains("process_crashed")).await;

    fs::write(rig.path("metrics"), get(port, "/metrics").1).unwrap();
    fs::write(rig.path("status"), status(&rig).to_string()).unwrap();
    rig.stop(Signal::TERM).await;
    assert_eq!(files_holding(rig.folder.path(), MARKER), [""; 0]);
    // The control: the same search finds what the operator may see, in each of these.
    assert!(
        files_holding(rig.folder.path(), &rig.keys(0).tenant_id().to_string()).len()
            > rig.stored().len() + 1
    );
    for file in ["log", "metrics", "status"] {
        assert!(
            files_holding(rig.folder.path(), "\"t0\"").iter().any(|name| name.ends_with(file)),
            "{file}"
        );
    }
}
