//! Confines a process of the appliance. Each child does this to itself, before the supervisor
//! hands it anything to read.

#![forbid(unsafe_code)]

#[cfg(feature = "gpu")]
mod gpu;
#[cfg(feature = "gpu")]
mod gpu_syscalls;
mod layers;
mod syscalls;

use std::{
    io,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
};

use anchorite_protocol::SandboxLayer;
use anchorite_wire::{
    control::{Confine, Confined},
    link,
    role::Role,
    socket,
};
use rustix::process::{self, Signal};

use crate::syscalls::Stage;

/// The socket to the supervisor. Only a confined process can have one.
pub struct Control {
    socket: OwnedFd,
    pub role: Role,
    pub layers: Vec<SandboxLayer>,
}

impl Control {
    pub fn into_socket(self) -> OwnedFd {
        self.socket
    }

    /// See [`tighten`].
    #[cfg(feature = "gpu")]
    pub fn tighten(&self) -> io::Result<()> {
        tighten(self.role, &self.layers)
    }
}

impl AsFd for Control {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

/// Confines this process as the supervisor on standard input asks. It must have one thread.
pub fn enter(role: Role) -> io::Result<Control> {
    anchorite_sys::close_inherited_descriptors()?;
    // Tokio makes a socket pair for signals once in a process, which seccomp would refuse later.
    link::run(async { Ok(()) })?;
    let control = io::stdin().as_fd().try_clone_to_owned()?;
    let request = socket::receive::<Confine>(&control)?.message;
    let outcome = confine(role, &request).map_err(|error| error.to_string());
    socket::send(&control, Confined(outcome.clone()))?;
    Ok(Control { socket: control, role, layers: outcome.map_err(io::Error::other)? })
}

/// Takes from every thread, the driver's too, what a process needed only to start CUDA.
#[cfg(feature = "gpu")]
pub fn tighten(role: Role, layers: &[SandboxLayer]) -> io::Result<()> {
    use SandboxLayer::{Landlock, Namespaces, NoDumps, Seccomp, Uid};
    let has = |all: &[_]| all.iter().all(|layer| layers.contains(layer));
    // Either way nothing opens for writing but the GPU's nodes and the threads' names. Root would
    // own the `mem` file beside those, and could change its code through it.
    let reopens = has(&[NoDumps])
        && !process::geteuid().is_root()
        && (has(&[Landlock]) || has(&[Namespaces, Uid]));
    if has(&[Seccomp]) { syscalls::restrict(role, Stage::OnGpu { reopens }) } else { Ok(()) }
}

/// Returns the layers that are now in force.
pub fn confine(role: Role, request: &Confine) -> io::Result<Vec<SandboxLayer>> {
    let mut in_force = Vec::new();
    let mut apply = |layer, step: &dyn Fn() -> io::Result<()>| {
        if request.layers.as_ref().is_none_or(|wanted| wanted.contains(&layer)) {
            match step() {
                Ok(()) => in_force.push(layer),
                Err(_) if request.layers.is_none() => {}
                Err(error) => return Err(io::Error::other(format!("{layer}: {error}"))),
            }
        }
        Ok(())
    };
    // Each step needs a privilege or a system call that a later one takes away.
    let supervisor = process::getppid();
    let (files, stage) = match (&request.gpu, role) {
        (None, _) => (Vec::new(), Stage::WithoutGpu),
        #[cfg(feature = "gpu")]
        (Some(reach), Role::Engine | Role::Probe | Role::Holder) => {
            (gpu::rules(reach), Stage::StartingCuda)
        }
        (Some(_), _) => return Err(io::Error::other(format!("a {role} never gets the GPU"))),
    };
    layers::limit_memory(request.memory_bytes)?;
    apply(SandboxLayer::Namespaces, &|| layers::namespaces(&files))?;
    apply(SandboxLayer::Uid, &layers::own_uid)?;
    layers::drop_privileges()?;
    apply(SandboxLayer::NoDumps, &layers::no_dumps)?;
    // A change of uid clears this, so it comes after.
    process::set_parent_process_death_signal(Some(Signal::KILL))?;
    if process::getppid() != supervisor {
        return Err(io::Error::other("the supervisor has gone"));
    }
    apply(SandboxLayer::Landlock, &|| layers::landlock(&files))?;
    apply(SandboxLayer::Seccomp, &|| syscalls::restrict(role, stage))?;
    in_force.sort();
    Ok(in_force)
}
