//! Asks for an engine when there is work, and gives it back when there is none.
//! An engine is never reused, so ending it wipes all that it has not yet wiped by itself.

use std::{cell::Cell as Value, collections::HashMap, io, os::fd::OwnedFd, rc::Rc};

use anchorite_wire::{
    control::{FromCell, Urgency},
    engine::{Event, Finish, FromEngine, Job, JobId, JobSpec, Owner, ToEngine},
    link::{Link, Outbox},
    socket::Packet,
};
use tokio::{
    sync::{
        mpsc::{self, UnboundedReceiver, UnboundedSender},
        watch,
    },
    task,
    time::{self, Instant},
};

use crate::{Cell, blocks};

/// `None` says that the engine was lost.
type Listener = UnboundedSender<(JobId, Option<Event>)>;

pub enum Command {
    Submit(Box<Job>, Listener),
    Mask(JobId, Vec<u32>),
    Cancel(JobId),
    Granted(Option<OwnedFd>),
    Wanted(Option<Urgency>),
    Retire,
    AbandonJobs,
}

pub struct Engine {
    commands: UnboundedSender<Command>,
    next_job: Value<JobId>,
    leased: watch::Sender<bool>,
}

impl Engine {
    pub fn new() -> (Self, UnboundedReceiver<Command>) {
        let (commands, receiver) = mpsc::unbounded_channel();
        (Self { commands, next_job: Value::new(0), leased: watch::Sender::new(false) }, receiver)
    }

    pub fn submit(&self, user: u64, scope: [u8; 32], specs: Vec<JobSpec>) -> Jobs {
        let (listener, events) = mpsc::unbounded_channel();
        let (first, count) = (self.next_job.get(), specs.len() as u64);
        self.next_job.set(first + count);
        let owner = Owner { user, request: first };
        for (id, spec) in (first..).zip(specs) {
            let job = Box::new(Job { id, scope, owner, spec });
            let _ = self.commands.send(Command::Submit(job, listener.clone()));
        }
        Jobs { commands: self.commands.clone(), first, count, events }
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

/// Jobs that wait for an engine, each with its first mask if that has come.
#[derive(Default)]
struct Waiting(Vec<(Box<Job>, Listener, Option<Vec<u32>>)>);

impl Waiting {
    fn apply(&mut self, command: Command) {
        match command {
            Command::Submit(job, listener) => self.0.push((job, listener, None)),
            Command::Mask(id, allowed) => {
                if let Some((_, _, mask)) = self.0.iter_mut().find(|(job, ..)| job.id == id) {
                    *mask = Some(allowed);
                }
            }
            Command::Cancel(id) => {
                for (_, listener, _) in self.0.extract_if(.., |(job, ..)| job.id == id) {
                    let _ = listener.send((id, Some(Event::Finished(Finish::Cancelled))));
                }
            }
            Command::AbandonJobs => self.0.clear(),
            Command::Granted(_) | Command::Wanted(_) | Command::Retire => {}
        }
    }
}

pub async fn drive(cell: Rc<Cell>, mut commands: UnboundedReceiver<Command>) -> Option<()> {
    let mut waiting = Waiting::default();
    loop {
        while waiting.0.is_empty() {
            waiting.apply(commands.recv().await?);
        }
        cell.supervisor.send(FromCell::WantEngine).await.ok()?;
        let socket = loop {
            match commands.recv().await? {
                Command::Granted(socket) => break socket,
                command => waiting.apply(command),
            }
        };
        cell.engine.leased.send_replace(true);
        let mut listeners = HashMap::new();
        match socket.and_then(|socket| Link::new(socket).ok()) {
            Some(link) => {
                drop(Box::pin(work(&cell, link, &mut commands, &mut waiting, &mut listeners)).await)
            }
            None => {
                listeners.extend(waiting.0.drain(..).map(|(job, listener, _)| (job.id, listener)))
            }
        }
        for (job, listener) in listeners {
            let _ = listener.send((job, None));
        }
        cell.supervisor.send(FromCell::ReleaseEngine).await.ok()?;
        cell.engine.leased.send_replace(false);
        cell.stack_used.notify_one();
    }
}

/// Returns when the engine is lost or no longer needed.
async fn work(
    cell: &Rc<Cell>,
    link: Link,
    commands: &mut UnboundedReceiver<Command>,
    waiting: &mut Waiting,
    listeners: &mut HashMap<JobId, Listener>,
) -> io::Result<()> {
    // The queue is never the limit: the tenant's quota bounds the jobs, and each has few messages.
    let (mut inbox, engine) = link.split::<FromEngine, ToEngine>(1 << 20);
    let (mut wanted, mut retiring, mut submitted, mut all_sealed) = (None, false, 0, true);
    let mut last_work = Instant::now();
    loop {
        let urgency = if retiring { Some(Urgency::Now) } else { wanted };
        if urgency != Some(Urgency::Now) && !waiting.0.is_empty() {
            if listeners.is_empty() {
                last_work = Instant::now();
            }
            (submitted, all_sealed) = (submitted + waiting.0.len() as u64, false);
            start(&engine, waiting, listeners);
        }
        let patience = match (listeners.is_empty(), all_sealed) {
            (false, _) => cell.start.timers.hang,
            (true, true) if urgency.is_some() => return Ok(()),
            (true, true) => cell.linger(),
            // Blocks that are not sealed by then are lost, because the wipe delay is a promise.
            (true, false) => cell.linger() * 5 / 4,
        };
        tokio::select! {
            Some(command) = commands.recv() => match command {
                Command::Mask(job, allowed) if listeners.contains_key(&job) => engine.post(ToEngine::Mask { job, allowed })?,
                // The job ends here and now, so that a slow engine cannot put off the wipe.
                Command::Cancel(job) if listeners.contains_key(&job) => {
                    let cancelled = Some(Event::Finished(Finish::Cancelled));
                    let _ = listeners.remove(&job).map(|listener| listener.send((job, cancelled)));
                    last_work = Instant::now();
                    engine.post(ToEngine::Cancel(job))?;
                }
                Command::AbandonJobs => {
                    waiting.0.clear();
                    for (job, listener) in listeners.drain() {
                        let _ = (listener.send((job, None)), engine.post(ToEngine::Cancel(job)));
                        last_work = Instant::now();
                    }
                }
                Command::Wanted(urgency) => wanted = urgency,
                Command::Retire => retiring = true,
                command => waiting.apply(command),
            },
            packet = inbox.receive() => {
                let Packet { message, payload, .. } = packet?;
                match message {
                    FromEngine::Progress { job, event } => {
                        let finished = matches!(event, Event::Finished(_));
                        let Some(listener) = listeners.get(&job) else { continue };
                        let _ = listener.send((job, Some(event)));
                        if finished {
                            listeners.remove(&job);
                        }
                        last_work = Instant::now();
                    }
                    FromEngine::Want { job, blocks } => {
                        task::spawn_local(blocks::restore(cell.clone(), engine.clone(), job, blocks));
                    }
                    FromEngine::Export(block) => drop(blocks::store(cell, &block, &payload).await),
                    FromEngine::Idle { jobs } => all_sealed = jobs == submitted,
                }
            }
            () = time::sleep_until(last_work + patience) => {
                if listeners.is_empty() {
                    return Ok(());
                }
                if !cell.blocks.is_waiting() {
                    cell.supervisor.send(FromCell::EngineSilent).await?;
                }
                last_work = Instant::now();
            }
        }
    }
}

/// If the engine has gone, the next read from it says so.
fn start(
    engine: &Outbox<ToEngine>,
    waiting: &mut Waiting,
    listeners: &mut HashMap<JobId, Listener>,
) {
    for (job, listener, mask) in waiting.0.drain(..) {
        let id = job.id;
        listeners.insert(id, listener);
        let _ = engine.post(ToEngine::Generate(job));
        let _ = mask.map(|allowed| engine.post(ToEngine::Mask { job: id, allowed }));
    }
}
