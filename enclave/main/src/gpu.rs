//! The processes that open the GPU. Each starts CUDA, closes its sandbox, and only then says so.

use std::{
    io,
    os::fd::{AsFd, OwnedFd},
};

use anchorite_cuda::{Cuda, Footprint, Gpu, Room, SharedWeights, Weights};
use anchorite_sandbox::Control;
use anchorite_sys::SealedMap;
use anchorite_wire::{
    control::EngineStart,
    gpu::{Compare, Compared, Found, Hold, Memory, Probe, Started},
    socket::{self, Packet},
};

/// What a context is said to take at most. Its own process cannot measure it.
const CONTEXT_BYTES: u64 = 640 << 20;

/// What a process has for the supervisor once CUDA has started.
#[derive(Default)]
struct News {
    memory: Option<Memory>,
    shared_copy: Option<OwnedFd>,
}

/// `prove` runs behind the last filter, so that a call which that refuses fails the start, and not
/// a request. A failure goes to the supervisor as text, which is safe: no tenant has been near.
fn start<T, U>(
    control: &Control,
    set_up: impl FnOnce(&Gpu) -> io::Result<T>,
    prove: impl FnOnce(&Gpu, T) -> io::Result<(U, News)>,
) -> io::Result<U> {
    let outcome = Gpu::open().and_then(|gpu| {
        let made = set_up(&gpu)?;
        control.tighten()?;
        let (made, news) = prove(&gpu, made)?;
        Ok((made, gpu.uuid().into(), news))
    });
    match outcome {
        Ok((made, uuid, News { memory, shared_copy })) => {
            let started = Started(Ok(Found { uuid, memory }));
            socket::send(control, Packet::with_descriptors(started, Vec::from_iter(shared_copy)))?;
            Ok(made)
        }
        Err(cause) => {
            socket::send(control, Started(Err(crate::one_line(&cause))))?;
            Err(cause)
        }
    }
}

/// The sealed weights, and the copy on the device if that is shared.
struct Source {
    sealed: SealedMap,
    shared_copy: Option<OwnedFd>,
}

impl Source {
    fn new(mut descriptors: Vec<OwnedFd>) -> io::Result<Self> {
        let shared_copy = if descriptors.len() == 2 { descriptors.pop() } else { None };
        let [sealed] = socket::exactly(descriptors)?;
        Ok(Self { sealed: SealedMap::new(sealed)?, shared_copy })
    }

    fn backend(self, gpu: &Gpu, room: Room) -> io::Result<Cuda> {
        let weights = match &self.shared_copy {
            Some(copy) => Weights::import(gpu, &self.sealed, copy.as_fd())?,
            None => Weights::upload(gpu, &self.sealed)?,
        };
        Cuda::start(weights, room)
    }

    fn bytes(&self, lanes: u16, lane_bytes: u64) -> io::Result<u64> {
        let Footprint { weights, engine } = Footprint::of(&self.sealed, lanes.into(), lane_bytes)?;
        Ok(engine.saturating_add(if self.shared_copy.is_some() { 0 } else { weights }))
    }
}

pub fn start_engine(
    control: &Control,
    weights: Vec<OwnedFd>,
    &EngineStart { lanes, lane_bytes, adapter_bytes, .. }: &EngineStart,
) -> io::Result<Cuda> {
    let room = Room { lanes: lanes.into(), lane_bytes, adapter_bytes };
    start(
        control,
        |gpu| Source::new(weights)?.backend(gpu, room),
        |_, mut backend| backend.exercise().map(|()| (backend, News::default())),
    )
}

/// Measures the device, and if an engine fits there, shows that one works. It then keeps a bare
/// context until it is ended.
pub fn probe(control: Control) -> io::Result<()> {
    let Packet { message: Probe { pooled_lanes, lane_bytes }, descriptors, .. } =
        socket::receive(&control)?;
    let set_up = |gpu: &Gpu| {
        let (source, free) = (Source::new(descriptors)?, gpu.memory()?.free);
        let (one, pooled) = (source.bytes(1, lane_bytes)?, source.bytes(pooled_lanes, lane_bytes)?);
        let trial =
            (one <= free).then(|| source.backend(gpu, Room::for_kv(1, lane_bytes))).transpose()?;
        Ok((trial, free, one, pooled))
    };
    let _context = start(&control, set_up, |gpu, (mut trial, free, one, pooled)| {
        trial.as_mut().map(Cuda::exercise).transpose()?;
        let taken = free.saturating_sub(gpu.memory()?.free) + CONTEXT_BYTES;
        let unforeseen = taken.saturating_sub(one);
        drop(trial);
        let memory = Memory {
            free: gpu.memory()?.free,
            engine: (one + unforeseen).saturating_sub(lane_bytes),
            pooled_engine: pooled.saturating_add(unforeseen),
        };
        Ok((gpu.clone(), News { memory: Some(memory), shared_copy: None }))
    })?;
    socket::receive::<Probe>(&control).map(drop)
}

/// Owns the shared weights. It never has a key or a token.
pub fn hold(control: Control) -> io::Result<()> {
    let [sealed] = socket::exactly(socket::receive::<Hold>(&control)?.descriptors)?;
    let sealed = SealedMap::new(sealed)?;
    let set_up = |gpu: &Gpu| {
        let weights = SharedWeights::upload(gpu, &sealed)?;
        Ok((weights.export()?, weights))
    };
    let weights = start(&control, set_up, |_, (copy, weights)| {
        if !weights.matches(&sealed)? {
            return Err(io::Error::other("the GPU's copy of the weights differs from its source"));
        }
        Ok((weights, News { memory: None, shared_copy: Some(copy) }))
    })?;
    loop {
        socket::receive::<Compare>(&control)?;
        socket::send(&control, Compared { intact: weights.matches(&sealed)? })?;
    }
}
