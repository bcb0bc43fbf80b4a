//! A stand-in for the cell, talking to a real engine over a socket pair.
#![allow(dead_code, reason = "each test binary uses a part")]

use std::{
    collections::BTreeMap,
    io::{self, BufReader, Read},
    ops::Range,
    os::unix::net::UnixStream,
    thread,
    time::Duration,
};

use anchorite_engine::{
    Pace,
    testing::{Settings, Unpaced},
};
use anchorite_loader::testing;
use anchorite_protocol::{Device, Precision};
use anchorite_wire::{engine::*, frame};
use memmap2::MmapMut;

pub const HOUR: Duration = Duration::from_secs(3600);
pub const ROOMY: Settings =
    Settings { kv_bytes: 1 << 30, threads: 2, export_blocks: false, retention: HOUR };

pub fn load(mut archive: impl Read, precision: Precision) -> MmapMut {
    anchorite_loader::load(&mut archive, precision, Device::Cpu, MmapMut::map_anon).unwrap().0
}

pub fn tiny(precision: Precision) -> MmapMut {
    load(
        &testing::archive(&testing::random_model(&testing::tiny_config(), 1, "BF16", 1))[..],
        precision,
    )
}

pub fn prompt(seed: u64, len: usize) -> Vec<u32> {
    let mut rng = fastrand::Rng::with_seed(seed);
    (0..len).map(|_| rng.u32(..256)).collect()
}

pub fn greedy(prompt: Vec<u32>, max_tokens: u32) -> JobSpec {
    JobSpec {
        prompt,
        max_tokens,
        stop_tokens: Vec::new(),
        sampling: Sampling { temperature: 0.0, ..Sampling::default() },
        logprobs: Some(2),
        score_prompt: false,
        constrained: false,
        encoding: None,
        adapter: None,
    }
}

/// A token, its log probability and its alternatives.
pub type Choice = (u32, Option<f32>, Vec<(u32, f32)>);

#[derive(Debug, Default, Clone, PartialEq)]
pub struct Reply {
    pub cached: Option<u32>,
    pub prompt: Vec<Choice>,
    pub tokens: Vec<Choice>,
    pub finish: Option<Finish>,
}

pub struct Cell {
    pub stream: BufReader<UnixStream>,
    pub scope: [u8; 32],
    pub user: u64,
    /// Exported blocks by digest.
    pub store: BTreeMap<[u8; 32], Vec<u8>>,
    /// Of full blocks, whose size in these tests is a power of two.
    pub exports: usize,
    /// Whether a block that is computed twice must have the same bytes, as on the CPU.
    pub repeatable: bool,
    /// By job id.
    pub replies: Vec<Reply>,
    /// Job ids, in the order in which they finished.
    pub finished: Vec<usize>,
    idle_at: u64,
}

pub fn with_engine<T>(weights: &[u8], settings: Settings, test: impl FnOnce(&mut Cell) -> T) -> T {
    let (value, served) = with_paced(weights, settings, Unpaced(settings.threads), test);
    served.unwrap();
    value
}

pub fn with_paced<T>(
    weights: &[u8],
    settings: Settings,
    pace: impl Pace + Send,
    test: impl FnOnce(&mut Cell) -> T,
) -> (T, io::Result<()>) {
    let (ours, theirs) = UnixStream::pair().unwrap();
    thread::scope(|scope| {
        let engine =
            scope.spawn(|| anchorite_engine::testing::serve(weights, settings, theirs, pace));
        let mut cell = Cell::new(ours);
        let value = test(&mut cell);
        drop(cell);
        (value, engine.join().unwrap())
    })
}

impl Cell {
    pub fn new(stream: UnixStream) -> Self {
        // Turns a deadlock into a failure.
        stream.set_read_timeout(Some(Duration::from_secs(120))).unwrap();
        stream.set_write_timeout(Some(Duration::from_secs(120))).unwrap();
        let (stream, store) = (BufReader::new(stream), BTreeMap::new());
        Self {
            stream,
            scope: [0; 32],
            user: 0,
            store,
            exports: 0,
            repeatable: true,
            replies: Vec::new(),
            finished: Vec::new(),
            idle_at: 0,
        }
    }

    pub fn send(&mut self, message: ToEngine, payload: &[u8]) {
        frame::write(self.stream.get_mut(), &message, payload).unwrap();
    }

    /// Jobs then name it by this number.
    pub fn send_adapter(&mut self, number: u64, packed: &[u8]) {
        packed.chunks(5000).for_each(|piece| self.send(ToEngine::Adapter(number), piece));
    }

    pub fn submit(&mut self, spec: JobSpec) -> usize {
        self.submit_choices(spec, 1).start
    }

    /// One request of `count` jobs.
    pub fn submit_choices(&mut self, spec: JobSpec, count: usize) -> Range<usize> {
        let ids = self.replies.len()..self.replies.len() + count;
        let owner = Owner { user: self.user, request: ids.start as u64 };
        for id in ids.clone() {
            self.replies.push(Reply::default());
            let job = Job { id: id as u64, scope: self.scope, owner, spec: spec.clone() };
            self.send(ToEngine::Generate(Box::new(job)), &[]);
        }
        ids
    }

    pub fn read(&mut self) -> (FromEngine, Vec<u8>) {
        frame::read(&mut self.stream).unwrap()
    }

    /// Handles messages, and checks their order, until `done`.
    pub fn until(&mut self, done: impl Fn(&Self) -> bool) {
        while !done(self) {
            match self.read() {
                (FromEngine::Want { job, blocks, .. }, _) => {
                    for key in blocks {
                        let Some(bytes) = self.store.get(&key.digest) else { break };
                        frame::write(self.stream.get_mut(), &ToEngine::Restored(job), bytes)
                            .unwrap();
                    }
                    self.send(ToEngine::RestoreEnded(job), &[]);
                }
                (FromEngine::Export(key), bytes) if !bytes.len().is_power_of_two() => {
                    self.store.insert(key.digest, bytes);
                }
                (FromEngine::Export(key), bytes) => {
                    self.exports += 1;
                    let earlier = self.store.insert(key.digest, bytes.clone());
                    assert!(!self.repeatable || earlier.is_none_or(|earlier| earlier == bytes));
                }
                (FromEngine::Idle { jobs }, _) => self.idle_at = jobs,
                (FromEngine::Progress { job, event }, _) => {
                    if let Event::Finished(_) = event {
                        self.finished.push(job as usize);
                    }
                    self.replies[job as usize].record(event)
                }
            }
        }
    }

    pub fn settle(&mut self) {
        self.until(|cell| cell.idle_at == cell.replies.len() as u64);
        assert!(self.replies.iter().all(|reply| reply.finish.is_some()));
    }

    pub fn run(&mut self, spec: JobSpec) -> Reply {
        self.run_all([spec]).remove(0)
    }

    pub fn run_all(&mut self, specs: impl IntoIterator<Item = JobSpec>) -> Vec<Reply> {
        let first = self.replies.len();
        specs.into_iter().for_each(|spec| _ = self.submit(spec));
        self.settle();
        self.replies[first..].to_vec()
    }
}

impl Reply {
    fn record(&mut self, event: Event) {
        assert!(self.finish.is_none());
        let choice = |scored: Scored| (scored.token, scored.logprob, scored.alternatives);
        match (event, self.cached) {
            (Event::Started { cached_tokens }, None) => self.cached = Some(cached_tokens),
            (Event::PromptToken(scored), Some(_)) if self.tokens.is_empty() => {
                self.prompt.push(choice(scored))
            }
            (Event::Token(scored), Some(_)) => self.tokens.push(choice(scored)),
            (Event::Finished(finish), _) => self.finish = Some(finish),
            _ => panic!("an event out of order"),
        }
    }
}
