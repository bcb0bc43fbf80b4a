//! The real supervisor, router and vault, with cells and engines that have been taken over.
//!
//! The supervisor starts its children from the running program, which here is this test. A child
//! that is started for one of the rogue tenants runs the attacker's code in the real sandbox.

use std::{
    env, fs,
    io::{self, Read, Write},
    net::{TcpListener, TcpStream},
    os::fd::OwnedFd,
    process::ExitCode,
    sync::Arc,
    time::Duration,
};

use anchorite_client::{Call, Client, Events, Lease, Options, Policy, TenantKeys};
use anchorite_host::{Appliance, Booted, config::Config};
use anchorite_protocol::{Binding, Claims, Hex};
use anchorite_verify::{Attestation, PolicySeed, policy_template};
use anchorite_wire::{
    blocks::{FromVault, StorageReach, ToVault},
    control::{CellCertificate, CellKey, CellStart, FromCell, Routed, ToCell},
    role::Role,
    socket::{self, Packet},
};
use libtest_mimic::{Arguments, Trial};
use serde::{Deserialize, Serialize};
use serde_json::json;
use tempfile::TempDir;
use tokio::task::spawn_blocking;

const VICTIM: u8 = 1;
const ROGUE_CELL: u8 = 2;
const ROGUE_ENGINE: u8 = 3;

/// Children get no environment, so fixed keys are how they know which tenant is which.
fn keys(tenant: u8) -> TenantKeys {
    let secret = Hex([tenant; 32]);
    TenantKeys::from_file(
        format!("version = 1\nidentity = '{secret}'\nkv_key = '{secret}'").as_bytes(),
    )
    .unwrap()
}

/// What the test tells a rogue cell to try, after the ClientHello that routes the connection.
#[derive(Serialize, Deserialize)]
enum Attack {
    Nothing,
    Attest,
    Read([u8; 32]),
    WriteAndRead([u8; 32]),
    DeleteAll,
    SendGarbage,
    SendAHugeFrame,
    PoseAsRouter,
    TakeTwoEngines,
    FloodTheHardware,
}

fn rogue_cell() -> io::Result<()> {
    let control = anchorite_sandbox::enter(Role::Cell)?.into_socket();
    let [_, vault] = socket::exactly(socket::receive::<CellStart>(&control)?.descriptors)?;
    socket::send(&control, CellKey(Hex([4; 65])))?;
    socket::receive::<CellCertificate>(&control)?;
    loop {
        let Some(client) = socket::receive::<ToCell>(&control)?.descriptors.pop() else { continue };
        let (mut client, mut heard) = (TcpStream::from(client), Vec::new());
        client.set_nonblocking(false)?;
        client.read_to_end(&mut heard)?;
        let orders = heard.rsplit(|&byte| byte == b'\n').next().unwrap_or_default();
        client.write_all(&attack(serde_json::from_slice(orders)?, &control, &vault)?)?;
    }
}

/// Returns the loot.
fn attack(attack: Attack, control: &OwnedFd, vault: &OwnedFd) -> io::Result<Vec<u8>> {
    let attest = || FromCell::Attest {
        accepts: anchorite_wire::control::Accepts::EVERY_RELEASE,
        binding: Binding { nonce: Hex([0; 32]), exporter: Hex([0; 32]) },
        signed: true,
    };
    let from_vault = |request: ToVault| {
        socket::send(vault, request)?;
        let first = socket::receive::<FromVault>(vault)?;
        if matches!(first.message, FromVault::Block { .. }) {
            socket::receive::<FromVault>(vault)?;
        }
        Ok(first.payload.to_vec())
    };
    let get = |name| ToVault::Get { request: 0, names: vec![name], reach: StorageReach::Host };
    match attack {
        Attack::Nothing => return Ok(b"alive".into()),
        Attack::Attest => {
            socket::send(control, attest())?;
            loop {
                if let Packet { message: ToCell::Attested { .. }, payload, .. } =
                    socket::receive(control)?
                {
                    return Ok(payload.into());
                }
            }
        }
        Attack::Read(name) => return from_vault(get(name)),
        Attack::WriteAndRead(name) => {
            socket::send(
                vault,
                Packet::with_payload(ToVault::Put { name, reach: StorageReach::Host }, "forged"),
            )?;
            return from_vault(get(name));
        }
        Attack::DeleteAll => return from_vault(ToVault::Forget { request: 0 }),
        Attack::SendGarbage => drop(rustix::io::write(control, &[1, 0, 0, 0, 0, 0, 0, 0, 99])?),
        Attack::SendAHugeFrame => drop(rustix::io::write(control, &[255; 8])?),
        Attack::PoseAsRouter => {
            let routed = Routed(Some(keys(VICTIM).tenant_id()));
            socket::send(control, Packet::with_descriptors(routed, [vault.try_clone()?]))?;
        }
        Attack::TakeTwoEngines => {
            (0..2).try_for_each(|_| socket::send(control, FromCell::WantEngine(0)))?
        }
        Attack::FloodTheHardware => {
            (0..100_000).try_for_each(|_| socket::send(control, attest()))?
        }
    }
    // It answers pings, so only the attack can be why it is ended.
    loop {
        socket::receive::<ToCell>(control)?;
        socket::send(control, FromCell::Pong(Default::default()))?;
    }
}

/// Asks for no slice, and computes all the same.
fn rogue_engine() -> io::Result<()> {
    let _control = anchorite_sandbox::enter(Role::Engine)?;
    loop {
        std::hint::spin_loop();
    }
}

struct Scene {
    folder: TempDir,
    appliance: Appliance,
    booted: Booted,
}

impl Scene {
    async fn new() -> Self {
        let folder = TempDir::new().unwrap();
        anchorite_loader::testing::write_tiny_model(&folder, 1).unwrap();
        let mut config =
            "platform = 'simulated'\nmodel = '.'\nmodel_name = 'tiny'\ntimers.hang = '10m'\n"
                .to_owned();
        for tenant in [VICTIM, ROGUE_CELL, ROGUE_ENGINE] {
            config += &format!(
                "[[tenant]]\nname = 't{tenant}'\npublic_key = '{}'\n",
                keys(tenant).public_key()
            );
        }
        let config = Config {
            folder: folder.path().into(),
            ..Config::from_file(config.as_bytes()).unwrap()
        };
        let (appliance, booted) =
            Appliance::start(&config, TcpListener::bind("127.0.0.1:0").unwrap()).await.unwrap();
        Self { folder, appliance, booted }
    }

    fn client(&self, tenant: u8) -> Arc<Client> {
        let simulator = self.booted.simulator.as_ref().unwrap();
        let (simulated_root, measurements) =
            (Some(simulator.root()), vec![simulator.measurement()]);
        let policy = policy_template(&PolicySeed {
            simulated_root,
            measurements,
            any_model: true,
            ..PolicySeed::default()
        });
        let options = Options {
            lease: Lease { host_storage: true, ..Lease::default() },
            ..Options::default()
        };
        let endpoint = self.booted.address.to_string().parse().unwrap();
        Client::new(endpoint, keys(tenant), Policy::from_file(policy.as_bytes()).unwrap(), options)
    }

    async fn attack(&self, attack: Attack) -> Vec<u8> {
        let address = self.booted.address;
        let exchange = move || {
            let builder = rustls::ClientConfig::builder_with_provider(
                rustls::crypto::aws_lc_rs::default_provider().into(),
            );
            let config = builder
                .with_safe_default_protocol_versions()
                .unwrap()
                .with_root_certificates(rustls::RootCertStore::empty());
            let name = keys(ROGUE_CELL).tenant_id().server_name().try_into().unwrap();
            let mut cell = TcpStream::connect(address)?;
            rustls::ClientConnection::new(config.with_no_client_auth().into(), name)
                .unwrap()
                .write_tls(&mut cell)?;
            write!(cell, "\n{}", json!(attack))?;
            cell.shutdown(std::net::Shutdown::Write)?;
            cell.set_read_timeout(Some(Duration::from_secs(60)))?;
            let mut loot = Vec::new();
            cell.read_to_end(&mut loot).map(|_| loot)
        };
        spawn_blocking(exchange).await.unwrap().unwrap()
    }

    fn blocks(&self, tenant: u8) -> Vec<[u8; 32]> {
        let files =
            fs::read_dir(self.folder.path().join(format!("blocks/{}", keys(tenant).tenant_id())));
        files
            .into_iter()
            .flatten()
            .filter_map(|file| Some(file.ok()?.file_name().to_str()?.parse::<Hex<32>>().ok()?.0))
            .collect()
    }
}

async fn chat(client: Arc<Client>, max_tokens: u32) -> Events {
    let messages = json!([{"role": "user", "content": "a prompt that fills a block or two"}]);
    let request = json!({"model": "tiny", "messages": messages, "max_tokens": max_tokens, "ignore_eos": true, "stream": true});
    Events::new(client.send(&Call::post("/v1/chat/completions", &request)).await.unwrap())
        .await
        .unwrap()
}

async fn finish(mut events: Events) {
    while events.next().await.unwrap().is_some() {}
}

async fn a_rogue_cell_gets_only_its_own_claims_and_blocks(scene: &Scene) {
    let attestation = Attestation::from_json(&scene.attack(Attack::Attest).await).unwrap();
    assert_eq!(
        serde_json::from_str::<Claims>(&attestation.claims).unwrap().tenant,
        keys(ROGUE_CELL).tenant_id()
    );
    assert!(!attestation.claims.contains(&keys(VICTIM).tenant_id().to_string()));

    finish(chat(scene.client(VICTIM), 1).await).await;
    while scene.blocks(VICTIM).is_empty() {
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    let name = scene.blocks(VICTIM)[0];
    assert_eq!(scene.attack(Attack::Read(name)).await, b"");
    assert_eq!(scene.attack(Attack::WriteAndRead(name)).await, b"forged", "the control");
    scene.attack(Attack::DeleteAll).await;
    assert!(scene.blocks(ROGUE_CELL).is_empty());
    let file =
        scene.folder.path().join(format!("blocks/{}/{}", keys(VICTIM).tenant_id(), Hex(name)));
    assert!(fs::read(file).unwrap().starts_with(b"ANCH-KV"));
}

async fn a_cell_that_strays_is_ended_and_nobody_else_notices(scene: &Scene) {
    use Attack::*;
    for attack in [SendGarbage, SendAHugeFrame, PoseAsRouter, TakeTwoEngines, FloodTheHardware] {
        let stream = chat(scene.client(VICTIM), 50).await;
        assert_eq!(scene.attack(Nothing).await, b"alive", "the control");
        // The connection closes without a word only when its cell is killed.
        assert_eq!(scene.attack(attack).await, b"");
        finish(stream).await;
    }
}

fn is_stopped(command: &str) -> Option<bool> {
    let mut processes = fs::read_dir("/proc").unwrap().flatten().map(|entry| entry.path());
    let found = processes
        .find(|path| fs::read_to_string(path.join("cmdline")).is_ok_and(|line| line == command))?;
    Some(fs::read_to_string(found.join("stat")).ok()?.contains(") T "))
}

async fn an_engine_that_ignores_its_slice_is_stopped_while_another_has_work(scene: &Scene) {
    let rogue = format!("anchorite\0engine\0{}\0", keys(ROGUE_ENGINE).tenant_id());
    let _request = tokio::spawn(chat(scene.client(ROGUE_ENGINE), 1));
    let pause = || tokio::time::sleep(Duration::from_millis(5));
    while is_stopped(&rogue).is_none() {
        pause().await;
    }
    for _ in 0..60 {
        assert_eq!(is_stopped(&rogue), Some(false), "the control: alone, it harms nobody");
        pause().await;
    }
    let victim = scene.client(VICTIM);
    let work = async {
        loop {
            finish(chat(victim.clone(), 3000).await).await;
        }
    };
    let stopped = async {
        while is_stopped(&rogue) != Some(true) {
            pause().await;
        }
    };
    tokio::select! { () = work => {}, () = stopped => {} }
}

fn trial(name: &str, test: impl AsyncFnOnce(&Scene) + Send + 'static) -> Trial {
    Trial::test(name, || {
        tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
            let scene = Scene::new().await;
            tokio::time::timeout(Duration::from_secs(120), test(&scene)).await?;
            // Killing the supervisor ends the rogues, which would not drain.
            drop(scene.appliance);
            Ok(())
        })
    })
}

fn main() -> ExitCode {
    let started_as = env::args().skip(1).collect::<Vec<_>>().join(" ");
    if started_as == format!("cell {}", keys(ROGUE_CELL).tenant_id()) {
        return ExitCode::from(u8::from(rogue_cell().is_err()));
    } else if started_as == format!("engine {}", keys(ROGUE_ENGINE).tenant_id()) {
        return ExitCode::from(u8::from(rogue_engine().is_err()));
    } else if let Some(status) = anchorite_enclave::run_role() {
        return status;
    }
    macro_rules! trials {
        ($($test:ident),+) => { vec![$(trial(stringify!($test), $test)),+] };
    }
    let trials = trials![
        a_rogue_cell_gets_only_its_own_claims_and_blocks,
        a_cell_that_strays_is_ended_and_nobody_else_notices,
        an_engine_that_ignores_its_slice_is_stopped_while_another_has_work
    ];
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}
