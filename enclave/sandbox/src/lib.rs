//! Confines a process of the appliance. Each child does this to itself, before the supervisor
//! hands it anything to read.

#![forbid(unsafe_code)]

mod layers;
mod syscalls;

use std::{
    io,
    os::fd::{AsFd, OwnedFd},
};

use anchorite_protocol::SandboxLayer;
use anchorite_wire::{
    control::{Confine, Confined, Role},
    link, socket,
};
use rustix::process::{self, Signal};

/// The socket to the supervisor. Only a confined process can have one.
pub struct Control(OwnedFd);

impl Control {
    pub fn into_socket(self) -> OwnedFd {
        self.0
    }
}

/// Confines this process as the supervisor on standard input asks. It must have one thread.
pub fn enter(role: Role) -> io::Result<Control> {
    anchorite_sys::close_inherited_descriptors()?;
    // Tokio makes a socket pair for signals once in a process, which seccomp would refuse later.
    link::run(async { Ok(()) })?;
    let control = io::stdin().as_fd().try_clone_to_owned()?;
    let request = socket::receive::<Confine>(&control)?.message;
    let outcome = confine(role, &request);
    let confined = outcome.is_ok();
    socket::send(&control, Confined(outcome.map_err(|error| error.to_string())))?;
    if confined { Ok(Control(control)) } else { Err(io::Error::other("not confined")) }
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
    layers::limit_memory(request.memory_bytes)?;
    apply(SandboxLayer::Namespaces, &layers::namespaces)?;
    apply(SandboxLayer::Uid, &layers::own_uid)?;
    layers::drop_privileges()?;
    apply(SandboxLayer::NoDumps, &layers::no_dumps)?;
    // A change of uid clears this, so it comes after.
    process::set_parent_process_death_signal(Some(Signal::KILL))?;
    if process::getppid() != supervisor {
        return Err(io::Error::other("the supervisor has gone"));
    }
    apply(SandboxLayer::Landlock, &layers::landlock)?;
    apply(SandboxLayer::Seccomp, &|| syscalls::restrict(role))?;
    in_force.sort();
    Ok(in_force)
}
