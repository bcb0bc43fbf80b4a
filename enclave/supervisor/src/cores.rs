//! Carries out what [`Shares`] decides: tells engines their cores, and stops those that take more.

use std::{cell::RefCell, collections::HashMap, time::Duration};

use anchorite_wire::{
    control::{Grant, Pulse},
    link::Outbox,
};
use rustix::process::{self, Pid, Signal};
use tokio::{
    sync::Notify,
    time::{self, Instant},
};

use crate::shares::Shares;

const SLICE: Duration = Duration::from_millis(10);

struct Engine {
    outbox: Outbox<Grant>,
    told: Grant,
    stopped: bool,
    cpu_time: Duration,
}

struct State {
    shares: Shares,
    engines: HashMap<u32, Engine>,
    charged_at: Instant,
}

pub struct Cores {
    state: RefCell<State>,
    seated: Notify,
}

/// An engine's place at the cores. Drop it before the process is reaped and its id reused.
pub struct Seat<'a> {
    cores: &'a Cores,
    pid: u32,
}

impl Cores {
    pub fn new(cores: u16, read_in_step: bool) -> Self {
        let state = State {
            shares: Shares::new(cores, read_in_step),
            engines: HashMap::new(),
            charged_at: Instant::now(),
        };
        Self { state: RefCell::new(state), seated: Notify::new() }
    }

    pub fn seat(&self, pid: u32, outbox: Outbox<Grant>) -> Seat<'_> {
        self.update(|state| {
            state.shares.add(pid, 1);
            let cpu_time = anchorite_sys::cpu_time(pid).unwrap_or_default();
            state
                .engines
                .insert(pid, Engine { outbox, told: Grant::default(), stopped: false, cpu_time });
        });
        self.seated.notify_one();
        Seat { cores: self, pid }
    }

    /// Ends each slice. One engine alone needs none.
    pub async fn keep_time(&self) {
        loop {
            while self.state.borrow().engines.len() < 2 {
                self.seated.notified().await;
            }
            time::sleep(SLICE).await;
            self.update(|_| ());
        }
    }

    fn update(&self, change: impl FnOnce(&mut State)) {
        let state = &mut *self.state.borrow_mut();
        let since = std::mem::replace(&mut state.charged_at, Instant::now());
        state.shares.charge((state.charged_at - since).as_secs_f64(), |pid| {
            let now = state.engines.get_mut(&pid).zip(anchorite_sys::cpu_time(pid));
            let used = now.map(|(engine, now)| {
                now.saturating_sub(std::mem::replace(&mut engine.cpu_time, now))
            });
            used.unwrap_or_default().as_secs_f64()
        });
        change(state);
        state.shares.allot(SLICE.as_secs_f64());
        for (&pid, share) in &state.shares.engines {
            let Some(engine) = state.engines.get_mut(&pid) else { continue };
            let grant = state.shares.grant(share);
            // One that rests reads nothing, and one at the gate need not be woken to go on waiting.
            let listens = share.pulse == Pulse::Busy
                || grant.round.is_some()
                || (share.pulse == Pulse::AtGate && !grant.gated);
            if listens && engine.told != grant && engine.outbox.post(grant).is_ok() {
                engine.told = grant;
            }
            if std::mem::replace(&mut engine.stopped, share.stopped) != share.stopped
                && let Some(pid) = Pid::from_raw(pid as i32)
            {
                let _ = process::kill_process(
                    pid,
                    if share.stopped { Signal::STOP } else { Signal::CONT },
                );
            }
        }
    }
}

impl Seat<'_> {
    pub fn hear(&self, pulse: Pulse) {
        self.cores.update(|state| state.shares.hear(self.pid, pulse));
    }

    pub fn set_weight(&self, weight: i32) {
        self.cores.update(|state| state.shares.set_weight(self.pid, weight));
    }
}

impl Drop for Seat<'_> {
    fn drop(&mut self) {
        self.cores.update(|state| {
            state.shares.engines.remove(&self.pid);
            state.engines.remove(&self.pid);
        });
    }
}
