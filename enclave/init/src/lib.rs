//! The guest's first process. It brings up the kernel's services, locks them, starts the supervisor
//! as `anchorite serve` would, and turns the VM off when that ends. It never has a tenant's data.

mod channel;
#[cfg(feature = "cloud")]
pub mod cloud;
mod command_line;
mod console;
mod devices;
#[cfg(feature = "gpu")]
mod gpu;
mod kernel;
#[cfg(feature = "gpu")]
mod verity;

use std::{
    fs::{self, File},
    io::{self, Read, Seek, SeekFrom},
    net::{Ipv4Addr, TcpListener},
    os::{
        fd::OwnedFd,
        unix::process::{CommandExt, ExitStatusExt},
    },
    path::Path,
    process::{Child, Command, ExitStatus, Stdio},
    thread,
};

use anchorite_wire::{
    boot::{Boot, MODEL_DISK, Network, STOPPED_IN_ORDER},
    gpu::Driver,
    host::Launch,
    socket::{self, Packet},
};
use anyhow::{Context, Result, bail, ensure};
use rustix::process::{self, Pid, WaitOptions};

use crate::channel::Port;
pub use crate::command_line::CommandLine;

/// Whether the kernel started this program, and not a container's runtime.
pub fn is_init() -> bool {
    std::process::id() == 1 && std::env::args_os().next().is_some_and(|name| name == "/init")
}

pub fn run() -> ! {
    std::panic::set_hook(Box::new(|_| turn_off("init panicked")));
    turn_off(&last_words(&live()))
}

fn last_words(outcome: &Result<()>) -> String {
    outcome.as_ref().map_or_else(|error| format!("{error:#}"), |()| STOPPED_IN_ORDER.into())
}

/// Powering off takes ACPI code, so the guest resets, which ends a confidential VM.
fn turn_off(cause: &str) -> ! {
    console::say(cause);
    let _ = anchorite_sys::reset();
    std::process::exit(1)
}

fn live() -> Result<()> {
    kernel::mount_filesystems()?;
    console::detach_input()?;
    kernel::check_that_no_acpi_code_runs()?;
    let measured = CommandLine::parse(&fs::read_to_string("/proc/cmdline")?)?;
    kernel::load_modules("/modules".as_ref())?;
    #[cfg(feature = "gpu")]
    let _gpu =
        measured.gpu_volume.as_ref().map(|it| gpu::bring_up(it, measured.remote)).transpose()?;
    kernel::lock()?;

    let in_tee =
        ["/dev/sev-guest", "/dev/tdx_guest"].iter().any(|device| Path::new(device).exists());
    #[cfg(feature = "cloud")]
    if measured.remote {
        let (uplink, channel, model) = cloud::Uplink::start(in_tee)?;
        let outcome = uplink.boot().and_then(|boot| {
            check(&boot, measured.simulated, in_tee)?;
            let listener = TcpListener::bind((Ipv4Addr::UNSPECIFIED, boot.network.port))?;
            supervise(boot, [listener.into(), model, channel])
        });
        uplink.finish(last_words(&outcome));
        return outcome;
    }
    let (port, boot) = Port::open()?;
    check(&boot, measured.simulated, in_tee)?;
    let listener = listen(boot.network).context("cannot set up the network")?;
    let model = stream_model(boot.model_bytes).context("cannot read the model disk")?;
    let (channel, relay) = port.relay()?;
    let outcome = supervise(boot, [listener.into(), model, channel]);
    relay.finish();
    outcome
}

fn supervise(boot: Boot, inputs: [OwnedFd; 3]) -> Result<()> {
    console::say("starting the supervisor");
    console::silence_kernel()?;
    let launch = Launch {
        simulator: boot.simulator,
        attest_gpu: boot.attest_gpu,
        driver: Driver { libraries: vec!["/gpu/lib".into()], root: "/".into(), uuid: None },
        cgroup: Some(kernel::CGROUPS.into()),
        skip_sandbox: Vec::new(),
    };
    let (supervisor, control) = spawn("supervisor")?;
    socket::send::<Launch>(control, Packet::with_descriptors(launch, inputs))?;
    reap_until_it_ends(supervisor)
}

/// The measured command line alone chooses the platform.
fn check(boot: &Boot, simulated: bool, in_tee: bool) -> Result<()> {
    match (simulated, boot.simulator.is_some()) {
        (true, false) => {
            bail!("this image is for the simulated platform, and `platform` is hardware")
        }
        (false, true) => bail!("this image takes no simulator; build one with `--simulated`"),
        (false, false) if !in_tee => {
            bail!("this image runs only under SEV-SNP or TDX, and this VM has neither")
        }
        _ => Ok(()),
    }
}

fn listen(Network { address, prefix_bits, gateway, port }: Network) -> Result<TcpListener> {
    let netmask = !u32::MAX.checked_shr(prefix_bits.into()).unwrap_or(0);
    anchorite_sys::configure_interface(c"eth0", address, netmask.into())?;
    if let Some(gateway) = gateway {
        anchorite_sys::add_default_route(gateway).context("cannot use the gateway")?;
    }
    Ok(TcpListener::bind((Ipv4Addr::UNSPECIFIED, port))?)
}

/// The archive, without the disk's padding. A failed read cuts it short, which the loader refuses.
fn stream_model(bytes: u64) -> Result<OwnedFd> {
    let mut disk = File::open(devices::disk(MODEL_DISK)?)?;
    ensure!(disk.seek(SeekFrom::End(0))? >= bytes, "it is shorter than the host said");
    disk.rewind()?;
    let (near, far) = socket::wide_pair()?;
    thread::spawn(move || io::copy(&mut disk.take(bytes), &mut File::from(near)));
    Ok(far)
}

/// Also gives the other end of its standard input.
fn spawn(role: &str) -> Result<(Child, OwnedFd)> {
    let (near, far) = socket::pair()?;
    let mut command = Command::new("/init");
    command.arg0("anchorite").arg(role).env_clear().stdin(far).stderr(Stdio::piped());
    Ok((command.spawn().with_context(|| format!("cannot start the {role}"))?, near))
}

/// Reaps orphans too. The supervisor has no tenant's text, so its last words are safe to pass on.
fn reap_until_it_ends(supervisor: Child) -> Result<()> {
    let status = loop {
        match rustix::io::retry_on_intr(|| process::wait(WaitOptions::empty()))? {
            Some((pid, status)) if pid == Pid::from_child(&supervisor) => break status,
            _ => {}
        }
    };
    if status.exit_status() == Some(0) {
        return Ok(());
    }
    let mut said = String::new();
    let _ = supervisor.stderr.map(|stderr| stderr.take(900).read_to_string(&mut said));
    match said.lines().find(|line| !line.is_empty()) {
        Some(line) => bail!("{}", line.trim_start_matches("error: ")),
        None => bail!("the supervisor ended ({})", ExitStatus::from_raw(status.as_raw())),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_measured_command_line_admits_a_simulator() {
        let boots = |simulated, in_tee, offered: bool| {
            let network =
                Network { address: Ipv4Addr::LOCALHOST, prefix_bits: 8, gateway: None, port: 1 };
            let simulator = offered.then(String::new);
            let boot = Boot { simulator, attest_gpu: false, model_bytes: 0, network };
            check(&boot, simulated, in_tee).is_ok()
        };
        for in_tee in [false, true] {
            assert!(boots(true, in_tee, true));
            assert!(!boots(true, in_tee, false));
            assert!(!boots(false, in_tee, true));
            assert_eq!(boots(false, in_tee, false), in_tee);
        }
    }
}
