//! The one program that every process of the appliance runs. Its first argument is the role.

mod engine;
#[cfg(feature = "cuda")]
mod gpu;
mod loader;

use std::{error::Error, ffi::CString, io, process::ExitCode};

use anchorite_attester::Attester;
use anchorite_supervisor::Inputs;
use anchorite_wipe::WipingAllocator;
use anchorite_wire::{host::Launch, role::Role, socket};

#[global_allocator]
static ALLOCATOR: WipingAllocator = WipingAllocator;

/// Runs the role that the command line names, or returns `None` if it names none.
pub fn run_role() -> Option<ExitCode> {
    let name = std::env::args_os().nth(1)?.into_string().ok()?;
    let role = Role::ALL.into_iter().find(|role| role.name() == name);
    if role.is_none() && name != "supervisor" {
        return None;
    }
    // A process that has panicked is ended, and so replaced. Only a cell unwinds, because the
    // grammar library reports some bad schemas that way.
    if role != Some(Role::Cell) {
        std::panic::set_hook(Box::new(|_| std::process::exit(101)));
    }
    // Started through `/proc/self/exe`, the process would be listed as `exe`.
    let _ = CString::new(format!("anchorite-{name}")).map(|name| rustix::thread::set_name(&name));
    let outcome = if rustix::net::sockopt::socket_type(io::stdin()).is_err() {
        Err(io::Error::other(format!("the {name} is started by `anchorite serve`, not by hand")))
    } else {
        role.map_or_else(supervise, run_confined)
    };
    Some(outcome.map_or_else(
        |error| {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    ))
}

fn run_confined(role: Role) -> io::Result<()> {
    if matches!(role, Role::Cell | Role::Engine) {
        anchorite_wipe::wipe_freed_memory();
    }
    if role == Role::Vault {
        anchorite_sys::reuse_freed_memory(32 << 20);
    }
    let control = anchorite_sandbox::enter(role)?;
    match role {
        Role::Vault => anchorite_vault::run(control),
        Role::Loader => loader::run(control),
        Role::Router => anchorite_router::run(control),
        Role::Cell => anchorite_cell::run(control),
        Role::Engine => engine::run(control),
        #[cfg(feature = "cloud")]
        Role::Uplink => anchorite_uplink::run(control),
        #[cfg(not(feature = "cloud"))]
        Role::Uplink => Err(io::Error::other("this program was not built for a cloud")),
        #[cfg(feature = "cuda")]
        Role::Probe => gpu::probe(control),
        #[cfg(feature = "cuda")]
        Role::Holder => gpu::hold(control),
        // The supervisor has already refused a GPU: an image without CUDA has no driver either.
        #[cfg(not(feature = "cuda"))]
        Role::Probe | Role::Holder => Err(io::Error::other("this program was built without CUDA")),
    }
}

/// A cause that fits in a message to the supervisor.
fn one_line(cause: &dyn Error) -> String {
    cause.to_string().replace(char::is_control, " ").chars().take(240).collect()
}

/// Init, or outside a VM the launcher, passes the supervisor's inputs on standard input.
fn supervise() -> io::Result<()> {
    let launch = socket::receive::<Launch>(io::stdin())?;
    let [listener, model_archive, host_channel] = socket::exactly(launch.descriptors)?;
    let attester = attester(&launch.message).map_err(io::Error::other)?;
    let Launch { driver, cgroup, skip_sandbox, .. } = launch.message;
    anchorite_supervisor::run(Inputs {
        attester,
        driver,
        cgroup: cgroup.map(Into::into),
        skip_sandbox,
        listener,
        model_archive,
        host_channel,
    })
}

fn attester(launch: &Launch) -> Result<Attester, Box<dyn Error + Send + Sync>> {
    Ok(match (&launch.simulator, launch.attest_gpu) {
        (None, false) => Attester::hardware()?,
        #[cfg(feature = "cuda")]
        (None, true) => Attester::hardware()?
            .with_gpu(anchorite_attester::Nvml::open(&launch.driver.libraries)?)?,
        #[cfg(not(feature = "cuda"))]
        (None, true) => return Err("this image was built without a GPU's driver".into()),
        #[cfg(feature = "simulator")]
        (Some(file), attest_gpu) => {
            let simulator = anchorite_simulator::Simulator::from_file(file.as_bytes())?;
            match attest_gpu {
                true => Attester::simulated_with_gpu(simulator)?,
                false => Attester::simulated(simulator),
            }
        }
        #[cfg(not(feature = "simulator"))]
        (Some(_), _) => return Err("this program was built without the simulator".into()),
    })
}
