//! From an image to a policy: by its measurements, or by a publisher's signed releases.

#[path = "../../images/builder/tests/measure/stand_in.rs"]
mod boot_files;

use std::{fs, os::unix::fs::PermissionsExt};

use anchorite_image::{Image, PublisherKey, VcpuType};
use anchorite_simulator::{SimulatedCpu, Simulator};
use anchorite_verify::{SignedRelease, Time};
use rustix::process::Signal;
use serde_json::Value;

use crate::support::{Plan, Rig, anchorite, ask, prompt, text, unix_now};

/// An appliance whose simulator reports the launch digest of one of two images.
struct Deployment {
    rig: Rig,
    root: String,
    publisher: String,
}

impl Deployment {
    fn prepare() -> Self {
        let settings = "simulator = 'simulator.toml'\nrelease = 'release.toml'".into();
        let rig = Rig::prepare(Plan { settings, ..Plan::default() });
        for name in ["old", "new"] {
            boot_files::write_image(
                &rig.path(name),
                &format!("anchorite.platform=simulated {name}"),
            );
        }
        let simulator = Simulator::generate(SimulatedCpu::Snp);
        fs::write(rig.path("simulator.toml"), &*simulator.expose_file()).unwrap();
        let mut this = Self { rig, root: simulator.root().to_string(), publisher: String::new() };
        let printed = this.run("image keygen --out publisher.key");
        this.publisher = printed.trim().strip_prefix("publisher: ").unwrap().into();
        this
    }

    fn run(&self, arguments: &str) -> String {
        let output = anchorite(self.rig.folder.path(), arguments);
        assert!(output.status.success(), "{arguments}: {}", text(&output.stderr));
        text(&output.stdout)
    }

    fn write(&self, name: &str, contents: &str) {
        fs::write(self.rig.path(name), contents).unwrap();
    }

    fn boot(&mut self, image: &str, release: &str) {
        let digest =
            Image::open(&self.rig.path(image)).unwrap().snp_measurement(4, VcpuType::Genoa);
        let simulator = Simulator::from_file(&fs::read(self.rig.path("simulator.toml")).unwrap());
        let simulator = simulator.unwrap().with_launch_digest(digest.unwrap());
        self.write("simulator.toml", &simulator.expose_file());
        self.write("release.toml", release);
        self.rig.start();
    }

    fn trust(&self, options: &str) {
        let init = format!("policy init --any-model --simulated-root {} {options}", self.root);
        self.write("tenant.toml", &self.run(&init));
    }

    /// The codes of the refusals, and the verdict.
    fn judge(&self, command: &str) -> (String, Value) {
        let output =
            anchorite(self.rig.folder.path(), &format!("{command} --policy tenant.toml --json"));
        let verdict: Value = serde_json::from_slice(&output.stdout).unwrap();
        assert_eq!(verdict["accepted"], output.status.success());
        let checks = verdict["checks"].as_array().unwrap_or_else(|| panic!("{verdict}"));
        let codes: Vec<_> = checks.iter().filter_map(|check| check["code"].as_str()).collect();
        (codes.join(" "), verdict)
    }

    fn verify(&self, options: &str) -> (String, Value) {
        self.judge(&format!("verify {} --key 0.key{options}", self.rig.endpoint()))
    }
}

#[tokio::test]
async fn an_upgrade_needs_no_change_of_policy_and_a_rollback_is_refused() {
    let mut it = Deployment::prepare();
    let seven = it.run("image sign old --key publisher.key --release 7");
    let eight = it.run("image sign new --key publisher.key --release 8");
    it.trust(&format!("--publisher {} --min-release 7", it.publisher));
    for (image, release, number) in [("old", &seven, 7), ("new", &eight, 8)] {
        it.boot(image, release);
        let (refusals, verdict) = it.verify("");
        assert_eq!((refusals.as_str(), &verdict["release"]), ("", &number.into()));
        fs::copy(it.rig.path("tenant.toml"), it.rig.path("policy.toml")).unwrap();
        ask(&it.rig.client(0), &prompt("hello", 2)).await;
        it.rig.stop(Signal::TERM).await;
    }

    it.trust(&format!("--publisher {} --min-release 8", it.publisher));
    it.boot("old", &seven);
    assert_eq!(it.verify("").0, "Rollback");
    it.write("release.toml", &eight);
    it.rig.reload().await;
    assert_eq!(it.verify("").0, "NotReleased");
}

#[tokio::test]
async fn a_foreign_or_expired_release_is_refused_and_a_good_one_is_saved() {
    let mut it = Deployment::prepare();
    let good = it.run("image sign old new --key publisher.key --release 7 --expires 30d");
    it.run("image keygen --out foreign.key");
    let foreign = it.run("image sign old --key foreign.key --release 7");
    let mut release = SignedRelease::from_file(good.as_bytes()).unwrap().release;
    release.expires = Time(unix_now() as i64 - 1);
    let key = PublisherKey::from_file(&fs::read(it.rig.path("publisher.key")).unwrap()).unwrap();
    it.trust(&format!("--publisher {} --min-release 7", it.publisher));

    it.boot("old", &foreign);
    assert_eq!(it.verify("").0, "Publisher");
    for (release, refusals) in [(key.sign(&release).unwrap(), "ReleaseExpired"), (good, "")] {
        it.write("release.toml", &release);
        it.rig.reload().await;
        assert_eq!(it.verify("").0, refusals);
    }

    let good = fs::read_to_string(it.rig.path("release.toml")).unwrap();
    for bad in [
        good.replace("number = 7", "number = 8"),
        fs::read_to_string(it.rig.path("publisher.key")).unwrap(),
    ] {
        assert_ne!(bad, good);
        it.write("release.toml", &bad);
        let before = it.rig.log().matches("is not a signed release").count();
        crate::support::processes::send(it.rig.pid(), Signal::HUP);
        crate::support::until("the refusal", || {
            it.rig.log().matches("is not a signed release").count() > before
        })
        .await;
        assert_eq!(it.verify("").0, "");
    }
    it.verify(" --save-evidence saved");
    assert_eq!(it.judge("evidence check saved").0, "");
    let later = Time(unix_now() as i64 + 31 * 86_400);
    assert_eq!(it.judge(&format!("evidence check saved --at {later}")).0, "ReleaseExpired");
    fs::remove_file(it.rig.path("saved/release.toml")).unwrap();
    assert_eq!(it.judge("evidence check saved").0, "ReleaseMissing");
}

#[test]
fn a_policy_from_an_image_accepts_that_image_in_its_shapes_alone() {
    let mut it = Deployment::prepare();
    it.boot("old", &it.run("image sign old --key publisher.key --release 1"));
    for (options, refusals) in [
        ("--image old", ""),
        ("--image new --image old --vcpus 2,4 --vcpu-type epyc-genoa", ""),
        ("--image new", "Measurement"),
        ("--image old --vcpus 8", "Measurement"),
        ("--image old --vcpu-type EPYC-Milan", "Measurement"),
    ] {
        it.trust(options);
        assert_eq!(it.verify("").0, refusals, "{options}");
    }
}

#[test]
fn tdx_is_trusted_only_with_rtmr0() {
    let it = Deployment::prepare();
    boot_files::write_image(&it.rig.path("real"), "quiet");
    let measured = it.run("image measure real --vcpus 2 --vcpu-type EPYC-Turin --json");
    let measured: Value = serde_json::from_str(&measured).unwrap();
    let without = it.run("policy init --image real");
    let with = it.run(&format!("policy init --image real --rtmr0 {}", "ab".repeat(48)));
    assert!(without.contains(measured["snp_measurement"].as_str().unwrap()));
    assert!(!without.contains("\n[[tdx.measurements]]"));
    for register in ["mrtd", "rtmr1", "rtmr2"] {
        assert!(with.contains(&format!("\n{register} = {}\n", measured[register])), "{with}");
    }
    assert!(with.contains(&format!("\nrtmr0 = \"{}\"\n", "ab".repeat(48))));
}

#[test]
fn mistakes_are_named_and_no_key_is_lost() {
    let it = Deployment::prepare();
    let key = it.rig.path("publisher.key");
    let before = fs::read(&key).unwrap();
    let sign = "image sign old --release 1 --key";
    for (arguments, status, words) in [
        ("image keygen --out publisher.key".into(), 1, "already exists"),
        (format!("{sign} publisher.key --out publisher.key"), 1, "already exists"),
        (format!("{sign} publisher.key --expires 2020-01-01"), 1, "has passed"),
        (format!("{sign} publisher.key --expires soon"), 2, "expected a date"),
        (format!("{sign} 0.key"), 1, "publisher_secret"),
        ("image sign --release 1 --key publisher.key".into(), 2, "DIR"),
        ("image measure tiny --vcpus 1 --vcpu-type EPYC-v4".into(), 1, "no file firmware.fd"),
        ("image measure old --vcpus 0 --vcpu-type EPYC-v4".into(), 2, "1..=1024"),
        ("image measure old --vcpus 1 --vcpu-type host".into(), 2, "EPYC-Genoa"),
        ("image build --out image".into(), 1, "--source"),
        ("policy init --image old".into(), 1, "--simulated-root"),
        ("policy init --vcpus 2".into(), 2, "--image"),
        (format!("policy init --rtmr0 {}", "ab".repeat(48)), 1, "needs --image or --publisher"),
        (format!("policy init --publisher {}", it.publisher), 2, "--min-release"),
    ] {
        let output = anchorite(it.rig.folder.path(), &arguments);
        let error = text(&output.stderr);
        assert!(
            output.status.code() == Some(status) && error.contains(words),
            "{arguments}: {error}"
        );
    }
    assert_eq!(fs::read(&key).unwrap(), before);
    assert_eq!(key.metadata().unwrap().permissions().mode() & 0o777, 0o600);
}
