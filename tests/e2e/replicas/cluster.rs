//! Two replicas behind real HAProxy, with the shipped config, sharing a real S3 server.
//! `tests/run cluster` provides both programs.

use std::{
    env, fs,
    net::{TcpListener, TcpStream},
    process::{Child, Command, Stdio},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    thread,
};

use anchorite_client::{Call, Client, Endpoint, Lease, Options, Unverified};
use anchorite_protocol::ATTEST_PATH;
use object_store::ObjectStore;
use rustix::process::Signal;
use tempfile::NamedTempFile;

use super::{SECRET, answered, is_boot_of};
use crate::support::{
    CHAT, Plan, Rig, ask, cached, choices,
    direct::Direct,
    endless, eventually, prompt,
    stand_in::{OTHER_IMAGE, StandIn},
    store::{list, rig_and_store},
    stream, token, until,
};

/// Enough that each replica is all but sure to get two.
const TENANTS: usize = 32;

fn free_port() -> u16 {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}

struct Haproxy {
    process: Child,
    port: u16,
    _config: NamedTempFile,
}

impl Haproxy {
    /// Each server is a port for TLS and one for `/readyz`.
    async fn start(servers: [(u16, u16); 2]) -> Self {
        let (port, file) = (free_port(), NamedTempFile::new().unwrap());
        let mut config = include_str!("../../../images/haproxy/haproxy.cfg")
            .replace("bind :8443", &format!("bind 127.0.0.1:{port}"));
        for (id, (tls, monitor)) in (1..).zip(servers) {
            let shipped = format!("192.0.2.{id}:8443 id {id} port 9464");
            config = config.replace(&shipped, &format!("127.0.0.1:{tls} id {id} port {monitor}"));
        }
        assert!(!config.contains(":8443 ") && !config.contains("bind :"), "{config}");
        fs::write(&file, config).unwrap();
        let process = Command::new(env::var("HAPROXY").expect("`tests/run cluster` sets HAPROXY"))
            .env("LD_LIBRARY_PATH", env::var("HAPROXY_LIBRARIES").unwrap_or_default())
            .args(["-db", "-f"])
            .arg(file.path())
            .stdout(Stdio::null())
            .spawn()
            .unwrap();
        let mut haproxy = Self { process, port, _config: file };
        until("HAProxy listens", || {
            assert!(haproxy.process.try_wait().unwrap().is_none(), "HAProxy did not start");
            TcpStream::connect(("127.0.0.1", port)).is_ok()
        })
        .await;
        haproxy
    }

    fn endpoint(&self) -> Endpoint {
        format!("127.0.0.1:{}", self.port).parse().unwrap()
    }

    fn client(&self, rig: &Rig, tenant: usize) -> Arc<Client> {
        let lease = Lease { host_storage: true, ..Lease::default() };
        let options = Options { lease, ..Options::default() };
        Client::new(self.endpoint(), rig.keys(tenant), rig.policy(), options)
    }

    async fn sends_to(&self, rig: &Rig, tenant: usize) -> bool {
        let keys = rig.keys(tenant);
        let connection = Unverified::connect(&self.endpoint(), keys.tenant_id()).await.unwrap();
        is_boot_of(rig, connection.verify(&keys, &rig.policy()).await.unwrap().boot()).await
    }
}

impl Drop for Haproxy {
    fn drop(&mut self) {
        let _ = (self.process.kill(), self.process.wait());
    }
}

struct Cluster {
    replicas: [Rig; 2],
    monitors: [u16; 2],
    haproxy: Haproxy,
    store: Arc<dyn ObjectStore>,
    /// Two tenants whom HAProxy sends to each replica.
    tenants: [Vec<usize>; 2],
}

impl Cluster {
    async fn start() -> Self {
        assert!(env::var("S3_ENDPOINT").is_ok(), "`tests/run cluster` sets S3_ENDPOINT");
        let monitors = [free_port(), free_port()];
        let [first_monitor, second_monitor] = monitors
            .map(|port| format!("monitor = '127.0.0.1:{port}'\ndomain = 'llm.example.com'"));
        let (first, store) = rig_and_store(&first_monitor, |settings| {
            let tenants = vec![Some(""); TENANTS];
            Rig::from(Plan { settings: settings.into(), tenants, ..Plan::default() })
        });
        let mut second = first.replica();
        second.plan.settings = second.plan.settings.replace(&first_monitor, &second_monitor);
        second.start();
        let haproxy = Haproxy::start([(first.port, monitors[0]), (second.port, monitors[1])]).await;

        let (mut tenants, mut candidates) = ([Vec::new(), Vec::new()], 0..TENANTS);
        while tenants.iter().any(|found| found.len() < 2) {
            let tenant = candidates.next().expect("both replicas get tenants");
            tenants[usize::from(haproxy.sends_to(&second, tenant).await)].push(tenant);
        }
        tenants.iter_mut().for_each(|found| found.truncate(2));
        Self { replicas: [first, second], monitors, haproxy, store, tenants }
    }

    fn client(&self, tenant: usize) -> Arc<Client> {
        self.haproxy.client(&self.replicas[0], tenant)
    }
}

/// Clients that each stream and ask by turns, and accept no failure and no other answer.
struct Load {
    rounds: Arc<Vec<AtomicUsize>>,
    done: Arc<AtomicBool>,
    thread: thread::JoinHandle<()>,
}

impl Load {
    /// It has a thread of its own, because starting a replica blocks the test's.
    fn start(clients: Vec<Arc<Client>>) -> Self {
        let rounds = Arc::new(Vec::from_iter(clients.iter().map(|_| AtomicUsize::new(0))));
        let done = Arc::new(AtomicBool::new(false));
        let shared = (rounds.clone(), done.clone());
        let thread = thread::spawn(move || {
            let (rounds, done) = &shared;
            let work = clients.iter().zip(rounds.iter()).map(async |(client, rounds)| {
                let (request, mut first) = (prompt("a steady load", 60), None);
                while !done.load(Relaxed) {
                    let streamed = choices(stream(client, &request).await).await.unwrap();
                    let answers = (streamed, ask(client, &request).await["choices"].take());
                    assert_eq!(*first.get_or_insert(answers.clone()), answers);
                    rounds.fetch_add(1, Relaxed);
                }
            });
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
            runtime.unwrap().block_on(futures_util::future::join_all(work));
        });
        Self { rounds, done, thread }
    }

    async fn goes_on(&self) {
        let before = Vec::from_iter(self.rounds.iter().map(|rounds| rounds.load(Relaxed)));
        until("every client gets new answers", || {
            assert!(!self.thread.is_finished(), "a request failed");
            self.rounds
                .iter()
                .zip(&before)
                .all(|(rounds, before)| rounds.load(Relaxed) > before + 1)
        })
        .await;
    }

    async fn stop(self) {
        self.goes_on().await;
        self.done.store(true, Relaxed);
        self.thread.join().unwrap();
    }
}

#[tokio::test]
#[ignore = "needs HAProxy and SeaweedFS"]
async fn killing_a_replica_fails_only_its_streams_and_its_tenant_finds_its_cache_on_the_other() {
    let mut cluster = Cluster::start().await;
    let [victims, others] = cluster.tenants.clone();
    let (mover, document) = (cluster.client(victims[0]), prompt(&"a long document ".repeat(64), 8));
    let (cold, boot) = answered(&mover, &document).await;
    assert!(cached(&cold) == 0 && is_boot_of(&cluster.replicas[0], &boot).await);
    let prompt_tokens = cold["usage"]["prompt_tokens"].as_u64().unwrap();
    eventually("its blocks are stored", async || {
        (list(&*cluster.store).await.len() as u64 >= prompt_tokens / 16).then_some(())
    })
    .await;

    let load = Load::start(others.iter().map(|&tenant| cluster.client(tenant)).collect());
    load.goes_on().await;
    let spared = stream(&cluster.client(others[0]), &prompt("across the kill", 2000)).await;
    let spared = tokio::spawn(choices(spared));
    let doomed =
        [stream(&mover, &endless()).await, stream(&cluster.client(victims[1]), &endless()).await];
    cluster.replicas[0].stop(Signal::KILL).await;

    let (warm, boot) = answered(&mover, &document).await;
    assert!(is_boot_of(&cluster.replicas[1], &boot).await);
    assert!(cached(&warm) * 100 >= prompt_tokens * 95, "{}", warm["usage"]);
    assert_eq!(warm["choices"], cold["choices"]);
    for stream in doomed {
        assert!(choices(stream).await.is_err());
    }
    assert_eq!(spared.await.unwrap().unwrap().last().unwrap()[0]["finish_reason"], "length");
    load.stop().await;
}

#[tokio::test]
#[ignore = "needs HAProxy and SeaweedFS"]
async fn a_rolling_restart_fails_nothing() {
    let mut cluster = Cluster::start().await;
    let tenants = cluster.tenants.concat().repeat(2);
    let load = Load::start(tenants.iter().map(|&tenant| cluster.client(tenant)).collect());
    for replica in [0, 1, 0, 1] {
        load.goes_on().await;
        let (rig, tenant) = (&mut cluster.replicas[replica], cluster.tenants[replica][0]);
        rig.restart().await;
        eventually("HAProxy sends its tenants back", async || {
            cluster.haproxy.sends_to(rig, tenant).await.then_some(())
        })
        .await;
    }
    load.stop().await;
}

#[tokio::test]
#[ignore = "needs HAProxy and SeaweedFS"]
async fn a_replica_with_an_untrusted_measurement_receives_no_key_or_prompt() {
    let cluster = Cluster::start().await;
    let (rig, tenant, monitor) = (&cluster.replicas[0], cluster.tenants[1][0], cluster.monitors[0]);
    // It takes the second replica's place, and so its tenants, and passes for healthy.
    let untrusted = StandIn::of_another_image(rig, tenant).await;
    let haproxy = Haproxy::start([(rig.port, monitor), (untrusted.port, monitor)]).await;
    let (_, boot) = answered(&haproxy.client(rig, tenant), &prompt(SECRET, 1)).await;
    assert!(is_boot_of(rig, &boot).await);
    assert!(
        untrusted.heard().lines().map(|line| line.split(' ').nth(1).unwrap()).eq([ATTEST_PATH])
    );
    assert_eq!(untrusted.secrets_heard(&rig.keys(tenant), SECRET), [false; 3]);

    rig.edit_policy(rig.ready["measurement"].as_str().unwrap(), &OTHER_IMAGE.to_string());
    haproxy.client(rig, tenant).send(&Call::post(CHAT, &prompt(SECRET, 1))).await.unwrap();
    assert_eq!(untrusted.secrets_heard(&rig.keys(tenant), SECRET), [true; 3], "the control");
}

#[tokio::test]
#[ignore = "needs HAProxy and SeaweedFS"]
async fn a_stock_client_reaches_the_replica_that_its_tenant_verified_under_any_domain() {
    let cluster = Cluster::start().await;
    for (rig, tenants) in cluster.replicas.iter().zip(&cluster.tenants) {
        for &tenant in tenants {
            let name = format!("{}.llm.example.com", rig.keys(tenant).tenant_id());
            let cell = Direct { name, port: cluster.haproxy.port, ..Direct::to(rig, tenant).await };
            assert_eq!(cell.chat(&token(&rig.keys(tenant)), &prompt("hi", 1)).await.status, 200);
        }
    }
}
