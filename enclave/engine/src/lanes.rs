//! The serving loop. Each cell has a lane: its own scheduler and part of the KV pool. One batch
//! holds the work of all lanes. Only the pooled engine has more than one.

use std::{
    collections::VecDeque,
    io,
    sync::mpsc::SyncSender,
    thread,
    time::{Duration, Instant},
};

use anchorite_model::{Backend, Batch, lane_jobs, sampling::Scored};

use crate::{
    Member, Pace,
    link::{self, Inbound, Link},
    scheduler::{Scheduler, StepBudget},
};

/// Messages between two steps, so that one talkative cell cannot stop the others' tokens.
const MAX_MESSAGES: usize = 1024;
/// Blocks that an idle lane exports beside each of the others' steps.
const EXPORTS_BESIDE_A_STEP: usize = 16;
/// Up to this many rows, a step is memory-bound: it waits for the weights more than it computes.
const MEMORY_BOUND_ROWS: usize = 4;
/// How long a step waits for the next block of a restore.
const RESTORE_PATIENCE: Duration = Duration::from_millis(20);

/// How long the loop may sleep, if no message comes.
enum Wake {
    Now,
    At(Instant),
    Never,
}

struct Lane {
    /// Which part of the backend's blocks is this lane's.
    part: usize,
    link: Link,
    scheduler: Scheduler,
}

struct Lanes<'a> {
    backend: &'a mut dyn Backend,
    parts: usize,
    lanes: VecDeque<Lane>,
    waiting: VecDeque<Member>,
    links_opened: u64,
    batch: Batch,
    /// Whether the device is at a step that was planned ahead.
    is_ahead: bool,
    /// The longest of the recent steps, which is what the next is taken to need.
    step_time: Duration,
    stepped_at: Instant,
    /// A cell that breaks the protocol loses only its own lane. This is reported at the end.
    outcome: io::Result<()>,
}

pub fn serve(
    backend: &mut dyn Backend,
    parts: usize,
    members: impl Iterator<Item = Member> + Send + 'static,
    mut pace: impl Pace,
) -> io::Result<()> {
    let (sender, inbound) = link::channel(backend.description().block_bytes());
    let door = sender.clone();
    thread::Builder::new().spawn(move || {
        let mut joins = members.map(Inbound::Join).chain([Inbound::NoMoreJoins]);
        joins.try_for_each(|join| door.send(join)).is_ok()
    })?;
    let (lanes, waiting, batch) = Default::default();
    let mut all = Lanes {
        backend,
        parts,
        lanes,
        waiting,
        links_opened: 0,
        batch,
        is_ahead: false,
        step_time: Duration::ZERO,
        stepped_at: Instant::now(),
        outcome: Ok(()),
    };
    let (mut wake, mut open) = (Wake::Never, true);
    while open || !all.lanes.is_empty() {
        let first = inbound.try_recv().ok().or_else(|| match wake {
            Wake::Now => None,
            Wake::At(time) => {
                pace.rest();
                inbound.recv_timeout(time.saturating_duration_since(Instant::now())).ok()
            }
            Wake::Never => {
                pace.rest();
                inbound.recv().ok()
            }
        });
        for next in first.into_iter().chain(inbound.try_iter()).take(MAX_MESSAGES) {
            match next {
                Inbound::Join(member) => all.waiting.push_back(member),
                Inbound::NoMoreJoins => open = false,
                Inbound::Message(link, message, payload) => {
                    if let Some(lane) = all.lanes.iter_mut().find(|lane| lane.link.number == link) {
                        lane.scheduler.receive(all.backend, message, &payload)?;
                    }
                }
                Inbound::Sent => {}
                Inbound::Ended(link, outcome) => all.leave(link, outcome, &mut pace)?,
            }
        }
        all.seat(&sender)?;
        wake = all.advance(&mut pace)?;
    }
    all.outcome
}

impl Lanes<'_> {
    fn seat(&mut self, inbound: &SyncSender<Inbound>) -> io::Result<()> {
        while !self.waiting.is_empty()
            && let Some(part) =
                (0..self.parts).find(|&part| self.lanes.iter().all(|lane| lane.part != part))
            && let Some(Member { stream, kv_bytes, adapter_bytes, export_blocks, retention }) =
                self.waiting.pop_front()
        {
            let (each, block_bytes) =
                (self.backend.blocks() / self.parts, self.backend.description().block_bytes());
            let (first, count) = (part * each, each.min(kv_bytes as usize / block_bytes));
            let jobs = lane_jobs(self.backend.limits().outputs, self.parts);
            let saved_logits = (part * jobs) as u32..((part + 1) * jobs) as u32;
            let blocks = first as u32..(first + count) as u32;
            let scheduler =
                Scheduler::new(blocks, saved_logits, adapter_bytes, export_blocks, retention);
            self.links_opened += 1;
            let link = Link::open(self.links_opened, stream, inbound, block_bytes)?;
            self.lanes.push_back(Lane { part, link, scheduler });
        }
        Ok(())
    }

    fn leave(
        &mut self,
        link: u64,
        outcome: io::Result<()>,
        pace: &mut impl Pace,
    ) -> io::Result<()> {
        let index = self.lanes.iter().position(|lane| lane.link.number == link);
        if let Some(mut lane) = index.and_then(|index| self.lanes.remove(index)) {
            self.catch_up(pace)?;
            lane.scheduler.adapters.erase_all(self.backend)?;
            self.backend.wipe(lane.scheduler.used_blocks(), lane.scheduler.saved_logits.clone())?;
            self.batch = Batch::default();
            drop(lane);
            anchorite_wipe::scrub_stack();
            if self.outcome.is_ok() {
                self.outcome = outcome;
            }
        }
        Ok(())
    }

    /// Does the next piece of work.
    fn advance(&mut self, pace: &mut impl Pace) -> io::Result<Wake> {
        let was_ahead = self.is_ahead;
        // A cell that does not read holds up its own jobs, rather than filling our memory.
        for lane in self.lanes.iter_mut().filter(|lane| !lane.link.is_congested()) {
            lane.scheduler.prepare(self.backend, pace)?;
        }
        let busy = self.lanes.iter().any(|lane| lane.scheduler.has_jobs());
        let exported = self.export(busy)?;
        let pause = self.pause().filter(|_| busy);
        let stepping = busy && pause.is_none();
        // Nothing can be wiped during a step, so what would fall due in it goes before.
        let steps = u32::from(stepping) * (1 + u32::from(self.backend.limits().is_asynchronous));
        self.wipe(Instant::now() + steps * self.step_time, pace)?;
        self.batch.clear();
        if stepping && !self.is_ahead {
            self.plan()?;
        }
        // What is already owed goes out first: the cell can then work while we do.
        self.lanes.iter_mut().for_each(|lane| lane.link.send(lane.scheduler.take_frames()));
        let has_step = self.is_ahead || !self.batch.rows().is_empty();
        if has_step {
            self.step(pace)?;
        }
        for Lane { scheduler, link, .. } in &mut self.lanes {
            scheduler.end_export(self.backend)?;
            link.send(scheduler.take_frames());
        }
        if has_step || was_ahead {
            return Ok(Wake::Now);
        } else if exported {
            pace.rest();
            return Ok(Wake::Now);
        }
        let deadlines = self.lanes.iter().filter_map(|lane| lane.scheduler.wipe_deadline());
        Ok(deadlines.chain(pause).min().map_or(Wake::Never, Wake::At))
    }

    fn export(&mut self, busy: bool) -> io::Result<bool> {
        let (mut exported, limits) = (false, self.backend.limits());
        let copy = limits.blocks_in_a_copy;
        let alone = self.lanes.len() == 1;
        for Lane { link, scheduler, .. } in &mut self.lanes {
            let most = match (busy, alone) {
                (false, _) => copy * usize::from(link.is_clear()),
                (true, false) => link.spare_blocks().min(EXPORTS_BESIDE_A_STEP),
                (true, true) => link.spare_blocks(),
            };
            if busy && limits.is_asynchronous {
                // One copy runs at a time. The lanes take turns at being first.
                exported = exported || scheduler.begin_export(self.backend, most.min(copy))?;
            } else {
                exported |= scheduler.export(self.backend, most)?;
            }
            scheduler.report_if_idle()?;
        }
        Ok(exported)
    }

    /// Until when to put off the next step, for blocks that are on their way in or would be lost.
    /// It is about one step's time at most, and never at another tenant's cost.
    fn pause(&self) -> Option<Instant> {
        let scheduler = &self.lanes.front().filter(|_| self.lanes.len() == 1)?.scheduler;
        let now = Instant::now();
        let restore = scheduler.restoring().map(|heard| heard + RESTORE_PATIENCE);
        let restore = restore.map(|time| time.min(self.stepped_at + self.step_time));
        let export = scheduler.export_deadline().filter(|&time| time <= now + self.step_time);
        restore.max(export).filter(|&time| time > now)
    }

    fn wipe(&mut self, until: Instant, pace: &mut impl Pace) -> io::Result<()> {
        let mut residue = false;
        for lane in &mut self.lanes {
            residue |= lane.scheduler.wipe(self.backend, until)?;
        }
        if residue {
            self.catch_up(pace)?;
            self.backend.wipe(0..0, 0..0)?;
            self.batch = Batch::default();
            anchorite_wipe::scrub_stack();
        }
        Ok(())
    }

    fn plan(&mut self) -> io::Result<()> {
        // Each lane in turn has the first claim on a step's budget.
        self.lanes.rotate_left(usize::from(self.lanes.len() > 1));
        let (mut decoding, mut chosen) = (0, 0);
        for index in 0..self.lanes.len() {
            let Lane { link, scheduler, .. } = &self.lanes[index];
            if !link.is_congested()
                && decoding + scheduler.decoding() <= self.backend.limits().outputs
            {
                decoding += scheduler.decoding();
                self.lanes.swap(chosen, index);
                chosen += 1;
            }
        }
        let mut budget = StepBudget::beside(decoding, self.backend.limits());
        self.lanes
            .range_mut(..chosen)
            .try_for_each(|lane| lane.scheduler.plan(self.backend, &mut self.batch, &mut budget))
    }

    fn step(&mut self, pace: &mut impl Pace) -> io::Result<()> {
        let began = Instant::now();
        pace.begin_step(self.batch.rows().len() <= MEMORY_BOUND_ROWS);
        let mut requests = Vec::new();
        if !self.is_ahead {
            self.lanes.iter_mut().for_each(|lane| lane.scheduler.add_requests(&mut requests));
        }
        let answers = if self.backend.limits().is_asynchronous {
            if !self.is_ahead {
                self.backend.begin_step(&self.batch, &requests)?;
            }
            self.is_ahead = self.begin_ahead()?;
            pace.checkpoint();
            self.backend.end_step(&mut || pace.checkpoint())?
        } else {
            self.backend.step(&self.batch, &requests, &mut || pace.checkpoint())?
        };
        self.absorb(answers)?;
        self.stepped_at = Instant::now();
        self.step_time = (self.stepped_at - began).max(self.step_time * 7 / 8);
        Ok(())
    }

    /// Queues the step after this one, if it can be planned yet. The device then waits for none of our work.
    fn begin_ahead(&mut self) -> io::Result<bool> {
        if !self
            .lanes
            .iter()
            .all(|lane| lane.scheduler.can_plan_ahead() && !lane.link.is_congested())
        {
            return Ok(false);
        }
        let mut requests = Vec::new();
        self.batch.clear();
        for lane in &mut self.lanes {
            lane.scheduler.plan_ahead(self.backend, &mut self.batch, &mut requests)?;
        }
        if requests.is_empty() {
            Ok(false)
        } else {
            self.backend.begin_step(&self.batch, &requests).map(|()| true)
        }
    }

    /// Ends a step that was planned ahead, so that a wipe leaves nothing of it.
    fn catch_up(&mut self, pace: &mut impl Pace) -> io::Result<()> {
        if !std::mem::take(&mut self.is_ahead) {
            return Ok(());
        }
        let answers = self.backend.end_step(&mut || pace.checkpoint())?;
        self.absorb(answers)
    }

    fn absorb(&mut self, mut answers: Vec<Option<Scored>>) -> io::Result<()> {
        for lane in &mut self.lanes {
            lane.scheduler.absorb(&mut answers)?;
            lane.link.send(lane.scheduler.take_frames());
        }
        Ok(())
    }
}
