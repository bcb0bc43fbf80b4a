//! How requests reach the task that drives the engine, and hear back from it.

use std::{cell::Cell, os::fd::OwnedFd, rc::Rc};

use anchorite_wire::{
    control::Urgency,
    engine::{Event, Job, JobId, JobSpec, Owner},
};
use tokio::sync::{
    mpsc::{self, UnboundedReceiver, UnboundedSender},
    watch,
};

use crate::adapters::Adapter;

/// `None` says that the engine was lost.
pub type Listener = UnboundedSender<(JobId, Option<Event>)>;

pub enum Command {
    Submit(Box<Job>, Option<Rc<Adapter>>, Listener),
    Mask(JobId, Vec<u32>),
    Cancel(JobId),
    EraseAdapter(u64),
    Granted(Option<OwnedFd>),
    Wanted(Option<Urgency>),
    Retire,
    AbandonJobs,
}

pub struct EngineHandle {
    commands: UnboundedSender<Command>,
    next_job: Cell<JobId>,
    pub leased: watch::Sender<bool>,
}

impl EngineHandle {
    pub fn new() -> (Self, UnboundedReceiver<Command>) {
        let (commands, receiver) = mpsc::unbounded_channel();
        (Self { commands, next_job: Cell::new(0), leased: watch::Sender::new(false) }, receiver)
    }

    pub fn commands(&self) -> UnboundedSender<Command> {
        self.commands.clone()
    }

    pub fn submit(
        &self,
        user: u64,
        scope: [u8; 32],
        adapter: Option<Rc<Adapter>>,
        specs: Vec<JobSpec>,
    ) -> Jobs {
        let (listener, events) = mpsc::unbounded_channel();
        let (first, count) = (self.next_job.get(), specs.len() as u64);
        self.next_job.set(first + count);
        let owner = Owner { user, request: first };
        for (id, spec) in (first..).zip(specs) {
            let spec = JobSpec { adapter: adapter.as_ref().map(|it| it.number), ..spec };
            let job = Box::new(Job { id, scope, owner, spec });
            let _ = self.commands.send(Command::Submit(job, adapter.clone(), listener.clone()));
        }
        Jobs { commands: self.commands.clone(), first, count, events, _adapter: adapter }
    }

    pub fn granted(&self, link: Option<OwnedFd>) {
        let _ = self.commands.send(Command::Granted(link));
    }

    /// Says how badly other tenants want this engine.
    pub fn wanted(&self, urgency: Option<Urgency>) {
        let _ = self.commands.send(Command::Wanted(urgency));
    }

    /// The present engine finishes its jobs, and gets no more.
    pub fn retire(&self) {
        let _ = self.commands.send(Command::Retire);
    }

    /// Fails every request, which leaves the engine free to hand over its blocks.
    pub fn abandon_jobs(&self) {
        let _ = self.commands.send(Command::AbandonJobs);
    }

    pub async fn gone(&self) {
        let _ = self.leased.subscribe().wait_for(|leased| !leased).await;
    }
}

/// The jobs of one request, one for each choice. Dropping this stops them.
pub struct Jobs {
    commands: UnboundedSender<Command>,
    first: JobId,
    count: u64,
    events: UnboundedReceiver<(JobId, Option<Event>)>,
    /// Kept until they have been cancelled.
    _adapter: Option<Rc<Adapter>>,
}

impl Jobs {
    /// The next event and its choice, or `None` if the engine was lost. Safe to cancel.
    pub async fn next(&mut self) -> Option<(usize, Event)> {
        let (job, event) = self.events.recv().await?;
        Some(((job - self.first) as usize, event?))
    }

    /// How many events have come and not been taken.
    pub fn backlog(&self) -> usize {
        self.events.len()
    }

    pub fn mask(&self, choice: usize, allowed: Vec<u32>) {
        let _ = self.commands.send(Command::Mask(self.first + choice as u64, allowed));
    }

    pub fn cancel(&self, choice: usize) {
        let _ = self.commands.send(Command::Cancel(self.first + choice as u64));
    }
}

impl Drop for Jobs {
    fn drop(&mut self) {
        (0..self.count as usize).for_each(|choice| self.cancel(choice));
    }
}
