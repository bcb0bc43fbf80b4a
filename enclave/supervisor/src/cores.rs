//! Carries out what [`Shares`] decides: tells engines their cores, and stops those that take more.

use std::{cell::RefCell, collections::HashMap, time::Duration};

use anchorite_protocol::TenantId;
use anchorite_wire::{
    control::{CoreGrant, EngineActivity},
    link::Outbox,
};
use rustix::process::{self, Pid, Signal};
use tokio::{
    sync::Notify,
    time::{self, Instant},
};

use crate::shares::Shares;

const SLICE: Duration = Duration::from_millis(10);

struct Scheduled {
    outbox: Outbox<CoreGrant>,
    told: CoreGrant,
    stopped: bool,
    cpu_time: Duration,
}

struct State {
    shares: Shares,
    engines: HashMap<u32, Scheduled>,
    charged_at: Instant,
}

pub struct Cores {
    state: RefCell<State>,
    engine_added: Notify,
}

/// Keeps an engine among those that the cores are shared between. Drop it
/// before the process is reaped and its id reused.
pub struct CoreShare<'a> {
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
        Self { state: RefCell::new(state), engine_added: Notify::new() }
    }

    pub fn add_engine(
        &self,
        pid: u32,
        tenant: Option<TenantId>,
        outbox: Outbox<CoreGrant>,
    ) -> CoreShare<'_> {
        self.update(|state| {
            state.shares.add(pid, tenant, 1);
            let cpu_time = anchorite_sys::cpu_time(pid).unwrap_or_default();
            state.engines.insert(
                pid,
                Scheduled { outbox, told: CoreGrant::default(), stopped: false, cpu_time },
            );
        });
        self.engine_added.notify_one();
        CoreShare { cores: self, pid }
    }

    pub fn are_idle(&self) -> bool {
        self.state.borrow().shares.engines.values().all(|it| it.activity == EngineActivity::Idle)
    }

    /// Shares the cores out again after each time slice, while there are two engines or more.
    pub async fn keep_time(&self) {
        loop {
            while self.state.borrow().engines.len() < 2 {
                self.engine_added.notified().await;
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
            // An idle engine reads no messages, and one that waits for a round need not be woken
            // only to go on waiting.
            let listens = share.activity == EngineActivity::Busy
                || grant.round.is_some()
                || (share.activity == EngineActivity::AwaitingRound && !grant.in_rounds);
            if listens && engine.told != grant && engine.outbox.try_send(grant).is_ok() {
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

impl CoreShare<'_> {
    pub fn record_activity(&self, activity: EngineActivity) {
        self.cores.update(|state| state.shares.record_activity(self.pid, activity));
    }

    pub fn set_weight(&self, weight: i32) {
        self.cores.update(|state| state.shares.set_weight(self.pid, weight));
    }
}

impl Drop for CoreShare<'_> {
    fn drop(&mut self) {
        self.cores.update(|state| {
            state.shares.engines.remove(&self.pid);
            state.engines.remove(&self.pid);
        });
    }
}
