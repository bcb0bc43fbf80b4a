//! Logs what is wrong in the guest: failed processes, a lack of descriptors, and silence.

use std::{
    mem,
    time::{Duration, Instant},
};

use anchorite_wire::{host::Fault, role::Role};

use crate::{log::Code, status::Phase};

/// The guest reports each second. After this many reports are missed, it counts as silent.
const SILENT_SECONDS: u32 = 8;
/// A shortage of descriptors is taken to last this long after it was last reported.
const SHORTAGE_LIFE: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Health {
    /// Since the supervisor's last report, which the vault carries.
    silent_seconds: u32,
    silence_logged: bool,
    shortage: Option<Instant>,
}

impl Health {
    /// Call it each second.
    pub fn tick(&mut self, phase: Phase) {
        self.silent_seconds =
            if phase == Phase::Starting { 0 } else { self.silent_seconds.saturating_add(1) };
        // A stopping guest has good cause to fall silent.
        if self.silent_seconds == SILENT_SECONDS && phase == Phase::Ready {
            self.silence_logged = true;
            Code::GuestSilent.log(format_args!(
                "the guest has not reported for {SILENT_SECONDS} seconds: its vault, its supervisor \
                 or all of it has stalled, so requests may be slow and no usage is recorded"
            ));
        }
    }

    pub fn heard(&mut self) {
        let seconds = mem::take(&mut self.silent_seconds);
        if mem::take(&mut self.silence_logged) {
            Code::GuestRecovered
                .log(format_args!("the guest reports again, after {seconds} seconds"));
        }
    }

    pub fn is_silent(&self) -> bool {
        self.silent_seconds >= SILENT_SECONDS
    }

    fn is_short(&self) -> bool {
        self.shortage.is_some_and(|reported| reported.elapsed() < SHORTAGE_LIFE)
    }

    pub fn out_of_descriptors(&mut self) {
        if !self.is_short() {
            Code::OutOfDescriptors.log(
                "the supervisor is out of file descriptors, so connections are dropped and \
                 processes cannot start; raise the hard limit on open files",
            );
        }
        self.shortage = Some(Instant::now());
    }

    /// `tenant` is the operator's name for it.
    pub fn fault(&self, role: Role, tenant: Option<&str>, fault: Fault) {
        let (code, what) = match fault {
            // The supervisor reports a process that it could not start as one that crashed.
            Fault::Crashed if self.is_short() => {
                (Code::OutOfDescriptors, "failed while file descriptors were short".into())
            }
            Fault::Crashed => (Code::ProcessCrashed, fault.to_string()),
            Fault::Hung => (Code::ProcessHung, fault.to_string()),
            Fault::Strayed => (Code::ProcessStrayed, fault.to_string()),
            Fault::Overstayed => (Code::LeaseOverstayed, fault.to_string()),
        };
        let owner = tenant.map(|name| format!(" of tenant {name}")).unwrap_or_default();
        code.log_for(tenant, format_args!("the {role}{owner} {what}"));
    }
}
