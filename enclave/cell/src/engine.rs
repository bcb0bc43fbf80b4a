//! Asks for an engine when there is work, and gives it back when there is none.
//! An engine is never reused, so ending it wipes all that it has not yet wiped by itself.

use std::{
    collections::{HashMap, HashSet},
    io,
    rc::Rc,
    time::Duration,
};

use anchorite_wire::{
    control::{FromCell, Urgency},
    engine::{Event, Finish, FromEngine, Job, JobId, ToEngine},
    link::{Link, Outbox},
    socket::Packet,
};
use tokio::{
    sync::mpsc::UnboundedReceiver,
    task,
    time::{self, Instant},
};

use crate::{
    CellState,
    adapters::Adapter,
    blocks,
    jobs::{Command, Listener},
};

/// The engine may have 256 of these on their way in.
const ADAPTER_PIECE_BYTES: usize = 128 << 10;

struct WaitingJob {
    job: Box<Job>,
    adapter: Option<Rc<Adapter>>,
    listener: Listener,
    /// Its first, if that has come.
    mask: Option<Vec<u32>>,
}

/// Jobs that wait for an engine.
#[derive(Default)]
struct Waiting(Vec<WaitingJob>);

impl Waiting {
    fn apply(&mut self, command: Command) {
        match command {
            Command::Submit(job, adapter, listener) => {
                self.0.push(WaitingJob { job, adapter, listener, mask: None })
            }
            Command::Mask(id, allowed) => {
                if let Some(waiting) = self.0.iter_mut().find(|it| it.job.id == id) {
                    waiting.mask = Some(allowed);
                }
            }
            Command::Cancel(id) => {
                for WaitingJob { listener, .. } in self.0.extract_if(.., |it| it.job.id == id) {
                    let _ = listener.send((id, Some(Event::Finished(Finish::Cancelled))));
                }
            }
            Command::AbandonJobs => self.0.clear(),
            Command::EraseAdapter(_)
            | Command::Granted(_)
            | Command::Wanted(_)
            | Command::Retire => {}
        }
    }
}

/// Each model has a task, and an engine, of its own.
pub async fn drive(
    cell: Rc<CellState>,
    model: usize,
    mut commands: UnboundedReceiver<Command>,
) -> Option<()> {
    let (mut waiting, leased) = (Waiting::default(), &cell.models.served[model].engine.leased);
    loop {
        while waiting.0.is_empty() {
            waiting.apply(commands.recv().await?);
        }
        cell.supervisor.send(FromCell::WantEngine(model)).await.ok()?;
        let socket = loop {
            match commands.recv().await? {
                Command::Granted(socket) => break socket,
                command => waiting.apply(command),
            }
        };
        leased.send_replace(true);
        let lost = match socket.and_then(|socket| Link::new(socket).ok()) {
            Some(link) => {
                Box::pin(Session::run(&cell, model, link, &mut commands, &mut waiting)).await
            }
            None => waiting.0.drain(..).map(|it| (it.job.id, it.listener)).collect(),
        };
        for (job, listener) in lost {
            let _ = listener.send((job, None));
        }
        cell.supervisor.send(FromCell::ReleaseEngine(model)).await.ok()?;
        leased.send_replace(false);
        cell.stack_used.notify_one();
    }
}

/// What the cell is waiting for from its engine.
#[derive(Clone, Copy, PartialEq)]
enum State {
    /// Jobs are running.
    Working,
    /// No job is left, but the engine has not yet handed over all its blocks to be sealed.
    Exporting,
    /// Nothing: the engine is kept only in case another request comes soon.
    Lingering,
}

/// The cell's use of one engine.
struct Session<'a> {
    cell: &'a Rc<CellState>,
    model: usize,
    engine: Outbox<ToEngine>,
    running: HashMap<JobId, Listener>,
    /// Those that the engine has been sent.
    adapters: HashSet<u64>,
    /// How many jobs the engine has been sent, and how many it had when it last had exported all.
    submitted: u64,
    exported: u64,
    /// How badly other tenants want the engine.
    wanted: Option<Urgency>,
    /// The cell itself wants to be rid of it, because the key has changed or the cell is ending.
    retiring: bool,
    last_work: Instant,
}

impl<'a> Session<'a> {
    /// Returns when the engine is lost or no longer needed, with the jobs that were still running.
    async fn run(
        cell: &'a Rc<CellState>,
        model: usize,
        link: Link,
        commands: &mut UnboundedReceiver<Command>,
        waiting: &mut Waiting,
    ) -> HashMap<JobId, Listener> {
        // The queue is never the limit: the tenant's quota bounds the jobs, and each has few messages.
        let (mut inbox, engine) = link.split::<FromEngine, ToEngine>(1 << 20);
        let mut session = Self {
            cell,
            model,
            engine,
            running: HashMap::new(),
            adapters: HashSet::new(),
            submitted: 0,
            exported: 0,
            wanted: None,
            retiring: false,
            last_work: Instant::now(),
        };
        loop {
            if session.urgency() != Some(Urgency::Now) {
                session.start(waiting);
            }
            let state = session.state();
            if state == State::Lingering && session.urgency().is_some() {
                break;
            }
            let outcome = tokio::select! {
                Some(command) = commands.recv() => session.on_command(command, waiting),
                packet = inbox.receive() => session.on_packet(packet).await,
                () = time::sleep_until(session.last_work + session.patience(state)) => match state {
                    State::Working => session.report_silence().await,
                    State::Exporting | State::Lingering => break,
                },
            };
            if outcome.is_err() {
                break;
            }
        }
        session.running
    }

    fn state(&self) -> State {
        if !self.running.is_empty() {
            State::Working
        } else if self.exported != self.submitted {
            State::Exporting
        } else {
            State::Lingering
        }
    }

    fn urgency(&self) -> Option<Urgency> {
        if self.retiring { Some(Urgency::Now) } else { self.wanted }
    }

    /// How long a state may last after the last work.
    fn patience(&self, state: State) -> Duration {
        match state {
            State::Working => self.cell.start.timers.hang,
            // Blocks that are not sealed by then are lost, because the wipe delay is a promise.
            State::Exporting => self.cell.linger() * 5 / 4,
            State::Lingering => self.cell.linger(),
        }
    }

    /// If the engine has gone, the next read from it says so.
    fn start(&mut self, waiting: &mut Waiting) {
        for WaitingJob { job, adapter, listener, mask } in waiting.0.drain(..) {
            if let Some(adapter) = adapter.filter(|it| self.adapters.insert(it.number)) {
                for piece in adapter.packed.chunks(ADAPTER_PIECE_BYTES) {
                    let (message, piece) =
                        (ToEngine::Adapter(adapter.number), adapter.packed.slice_ref(piece));
                    let _ = self.engine.try_send(Packet::with_payload(message, piece));
                }
            }
            if self.running.is_empty() {
                self.last_work = Instant::now();
            }
            let id = job.id;
            self.submitted += 1;
            self.running.insert(id, listener);
            let _ = self.engine.try_send(ToEngine::Generate(job));
            let _ = mask.map(|allowed| self.engine.try_send(ToEngine::Mask { job: id, allowed }));
        }
    }

    fn on_command(&mut self, command: Command, waiting: &mut Waiting) -> io::Result<()> {
        match command {
            Command::Mask(job, allowed) if self.running.contains_key(&job) => {
                self.engine.try_send(ToEngine::Mask { job, allowed })?;
            }
            // The job ends here and now, so that a slow engine cannot put off the wipe.
            Command::Cancel(job) if self.running.contains_key(&job) => {
                self.deliver(job, Event::Finished(Finish::Cancelled));
                self.engine.try_send(ToEngine::Cancel(job))?;
            }
            Command::AbandonJobs => {
                waiting.0.clear();
                for (job, listener) in self.running.drain() {
                    let _ = listener.send((job, None));
                    let _ = self.engine.try_send(ToEngine::Cancel(job));
                    self.last_work = Instant::now();
                }
            }
            Command::EraseAdapter(number) if self.adapters.remove(&number) => {
                self.engine.try_send(ToEngine::EraseAdapter(number))?;
            }
            Command::Wanted(urgency) => self.wanted = urgency,
            Command::Retire => self.retiring = true,
            command => waiting.apply(command),
        }
        Ok(())
    }

    async fn on_packet(&mut self, packet: io::Result<Packet<FromEngine>>) -> io::Result<()> {
        let Packet { message, payload, .. } = packet?;
        match message {
            FromEngine::Progress { job, event } => self.deliver(job, event),
            FromEngine::Want { job, blocks, computing } => {
                if !self.cell.models.served[self.model].restore_cost.choose_restore(computing) {
                    return self.engine.try_send(ToEngine::RestoreEnded(job));
                }
                let restore = blocks::restore(
                    self.cell.clone(),
                    self.model,
                    self.engine.clone(),
                    job,
                    blocks,
                );
                task::spawn_local(restore);
            }
            FromEngine::Export(block) => {
                blocks::store(self.cell, self.model, &block, &payload).await;
            }
            // A count that differs means that a new job crossed this message.
            FromEngine::Idle { jobs } if jobs == self.submitted => self.exported = jobs,
            FromEngine::Idle { .. } => {}
        }
        Ok(())
    }

    /// An event about a job that has ended is dropped.
    fn deliver(&mut self, job: JobId, event: Event) {
        let finished = matches!(event, Event::Finished(_));
        let Some(listener) = self.running.get(&job) else { return };
        let _ = listener.send((job, Some(event)));
        if finished {
            self.running.remove(&job);
        }
        self.last_work = Instant::now();
    }

    /// An engine that is waiting for sealed blocks is not to blame for its silence.
    async fn report_silence(&mut self) -> io::Result<()> {
        if !self.cell.blocks.is_waiting() {
            self.cell.supervisor.send(FromCell::EngineSilent(self.model)).await?;
        }
        self.last_work = Instant::now();
        Ok(())
    }
}
