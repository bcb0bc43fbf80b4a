//! An engine's use of the device.

use std::{collections::BTreeMap, io, ops::Range, sync::Arc};

use anchorite_model::{
    BLOCK_TOKENS, Backend, Batch, Checkpoint, Description, LEAST_OUTPUTS, Limits,
    adapter::{Adapter, AdapterId},
    sampling::{Action, Logits, LogitsRequest, Scored},
};

use crate::{
    Room, Weights,
    adapters::Adapters,
    model::DeviceModel,
    operations::launch_step,
    plan::{MAX_OUTPUTS, MAX_ROWS, PREFILL_ROWS, Packed, Shape},
    steps::{Steps, TIMED_ROWS},
    stream::{Graph, Span, Stream},
    worker::Worker,
};

pub struct Cuda {
    graphs: BTreeMap<Shape, Arc<Graph>>,
    steps: Steps,
    /// With a stream of its own, so that its copies run beside a step.
    side: (Worker, Arc<Stream>),
    pub(crate) model: DeviceModel,
    pub(crate) stream: Arc<Stream>,
    /// Blocks that are written but not yet on the device, and their bytes.
    arriving: (Vec<u32>, Vec<u8>),
    adapters: Adapters,
}

impl Cuda {
    /// Loads, allocates and captures all that serving will need, and tries it on an empty step.
    /// From then on the driver is asked only to copy, zero, launch a graph and wait.
    pub fn start(weights: Weights, room: Room) -> io::Result<Self> {
        let stream = Arc::new(Stream::new(&weights.gpu)?);
        let model = DeviceModel::new(&stream, weights, room)?;
        let steps = Steps::new(&stream, model.weights.layout.description.vocab)?;
        let side = Arc::new(Stream::new(&stream.gpu)?);
        let (side, (graphs, arriving, adapters)) =
            ((Worker::spawn(&side)?, side), Default::default());
        let mut cuda = Self { graphs, steps, side, model, stream, arriving, adapters };
        // Zeros are also an empty plan.
        cuda.wipe(0..0, 0..1)?;
        // Outside a capture first, since the driver loads each kernel on its first use.
        let smallest =
            Shape { prefill: true, rows: PREFILL_ROWS[0], adapted: room.adapter_bytes > 0 };
        launch_step(&mut cuda.model, smallest)?;
        for shape in Shape::all().filter(|shape| smallest.adapted || !shape.adapted) {
            if !shape.adapted {
                cuda.model.select_algorithms(shape)?;
            }
            let graph = cuda.stream.capture(|| launch_step(&mut cuda.model, shape))?;
            cuda.graphs.insert(shape, graph.into());
        }
        cuda.stream.launch(&cuda.graphs[&smallest])?;
        cuda.step(&Batch::default(), &[], &mut || 1)?;
        // The driver sets up its own staging memory on the first large copy in each direction.
        let buffers = &cuda.model.buffers;
        let zeros = cuda.steps.read(buffers.transit)?;
        cuda.stream.upload(buffers.transit, bytemuck::cast_slice(&zeros))?;
        cuda.stream.copy(buffers.values, buffers.shortlists)?;
        cuda.stream.wait()?;
        Ok(cuda)
    }

    /// Does each kind of work that serving does, on no tenant's data, and wipes what it leaves.
    pub fn exercise(&mut self) -> io::Result<()> {
        if self.blocks() == 0 {
            return Ok(());
        }
        let (mut batch, mut block) = (Batch::default(), Vec::new());
        // As long as is timed, so that the first request can already choose whether to restore.
        let rows = TIMED_ROWS.min(self.blocks() * BLOCK_TOKENS).min(self.description().context);
        let blocks = 0..rows.div_ceil(BLOCK_TOKENS) as u32;
        batch.push(&vec![0; rows], 0, &Vec::from_iter(blocks.clone()), 1);
        let action = Action::Score { token: 0, alternatives: 1 };
        self.step(&batch, &[LogitsRequest { logits: Logits::Output(0), action }], &mut || 1)?;
        self.read_blocks(&[0], &mut |_, bytes| block = bytes.into())?;
        self.begin_reading(&[0])?;
        self.end_reading(&mut |_, _| {})?;
        self.write_block(0, &block)?;
        self.deliver_blocks()?;
        self.wipe(blocks, 0..1)
    }

    /// Each run of consecutive blocks: where it lies in the cache, and where in `transit`.
    fn runs(&self, blocks: &[u32], transit: Span) -> io::Result<Vec<(Span, Span)>> {
        let (buffers, each, mut at) = (&self.model.buffers, self.description().block_bytes(), 0);
        let places = |run: &[u32]| {
            let bytes = run.len() * each;
            at += bytes;
            let cached = buffers.cache.part(run[0] as usize * each, bytes)?;
            Ok((cached, transit.part(at - bytes, bytes)?))
        };
        blocks.chunk_by(|a, b| a.checked_add(1) == Some(*b)).map(places).collect()
    }

    /// Copies blocks side by side into `to`, on the device, and returns the part that they fill.
    fn gather(&mut self, blocks: &[u32], to: Span) -> io::Result<Span> {
        self.deliver_blocks()?;
        self.steps.settle()?;
        for (cached, moving) in self.runs(blocks, to)? {
            self.stream.copy(moving, cached)?;
        }
        to.part(0, blocks.len() * self.description().block_bytes())
    }

    fn deliver_blocks(&mut self) -> io::Result<()> {
        let (blocks, bytes) = std::mem::take(&mut self.arriving);
        if blocks.is_empty() {
            return Ok(());
        }
        self.steps.settle()?;
        let transit = self.model.buffers.transit.part(0, bytes.len())?;
        self.stream.upload(transit, &bytes)?;
        for (cached, moving) in self.runs(&blocks, transit)? {
            self.stream.copy(cached, moving)?;
        }
        self.stream.zero(transit)
    }
}

impl Backend for Cuda {
    fn description(&self) -> &Description {
        &self.model.weights.layout.description
    }

    fn limits(&self) -> Limits {
        Limits {
            rows: MAX_ROWS,
            outputs: MAX_OUTPUTS,
            is_asynchronous: true,
            block_time: self.steps.block_time(),
            prefill_beside_decode: MAX_ROWS / 2 - LEAST_OUTPUTS,
            blocks_in_a_copy: self.model.buffers.transit.bytes / self.description().block_bytes(),
        }
    }

    fn blocks(&self) -> usize {
        self.model.buffers.cache.bytes / self.description().block_bytes()
    }

    fn step(
        &mut self,
        batch: &Batch,
        requests: &[LogitsRequest],
        checkpoint: Checkpoint,
    ) -> io::Result<Vec<Option<Scored>>> {
        checkpoint();
        self.begin_step(batch, requests)?;
        self.end_step(checkpoint)
    }

    fn begin_step(&mut self, batch: &Batch, requests: &[LogitsRequest]) -> io::Result<()> {
        let vocab = self.description().vocab;
        let saved_logits = self.model.buffers.saved_logits.bytes / (4 * vocab);
        if !(batch.fits(vocab, self.blocks(), MAX_ROWS, MAX_OUTPUTS)
            && batch.adapters().all(|id| self.adapters.start(id).is_some())
            && requests.len() <= MAX_OUTPUTS
            && requests
                .iter()
                .all(|request| request.fits(vocab, batch.outputs().len(), saved_logits)))
        {
            return Err(invalid("malformed batch"));
        }
        self.deliver_blocks()?;
        let DeviceModel { weights, kernels, buffers, .. } = &self.model;
        let mut packed = Packed::default();
        let shape =
            packed.pack(&weights.layout, kernels.decode_warps(), &self.adapters, batch, requests);
        self.steps.begin(batch, packed, self.graphs[&shape].clone(), buffers)
    }

    fn end_step(&mut self, checkpoint: Checkpoint) -> io::Result<Vec<Option<Scored>>> {
        self.steps.end(checkpoint)
    }

    fn read_blocks(
        &mut self,
        blocks: &[u32],
        take: &mut dyn FnMut(usize, &[u8]),
    ) -> io::Result<()> {
        let (each, together) = (self.description().block_bytes(), self.limits().blocks_in_a_copy);
        for (copy, blocks) in blocks.chunks(together).enumerate() {
            let transit = self.gather(blocks, self.model.buffers.transit)?;
            let words = self.steps.read(transit)?;
            self.stream.zero(transit)?;
            for (index, bytes) in bytemuck::cast_slice(&words).chunks(each).enumerate() {
                take(copy * together + index, bytes);
            }
        }
        Ok(())
    }

    fn begin_reading(&mut self, blocks: &[u32]) -> io::Result<()> {
        let leaving = self.gather(blocks, self.model.buffers.leaving)?;
        // Those copies stay on the device, and so are quick. The other stream must see them done.
        self.steps.read(leaving.part(0, 0)?)?;
        self.side.0.begin(move |stream| stream.words(leaving));
        Ok(())
    }

    fn end_reading(&mut self, take: &mut dyn FnMut(usize, &[u8])) -> io::Result<()> {
        let words = self.side.0.end(&mut || 1)?;
        self.steps.erase(self.model.buffers.leaving.part(0, 4 * words.len())?)?;
        let blocks = bytemuck::cast_slice(&words).chunks(self.description().block_bytes());
        blocks.enumerate().for_each(|(index, bytes)| take(index, bytes));
        Ok(())
    }

    fn write_block(&mut self, block: u32, bytes: &[u8]) -> io::Result<()> {
        if block as usize >= self.blocks() || bytes.len() != self.description().block_bytes() {
            return Err(invalid("no such KV block, or one of the wrong size"));
        }
        self.arriving.0.push(block);
        self.arriving.1.extend_from_slice(bytes);
        if self.arriving.0.len() == self.limits().blocks_in_a_copy {
            self.deliver_blocks()?;
        }
        Ok(())
    }

    fn erase_block(&mut self, block: u32) -> io::Result<()> {
        if self.arriving.0.contains(&block) {
            self.deliver_blocks()?;
        }
        let each = self.description().block_bytes();
        self.steps.erase(self.model.buffers.cache.part(block as usize * each, each)?)
    }

    fn erase_saved_logits(&mut self, slot: u32) -> io::Result<()> {
        let each = 4 * self.description().vocab;
        self.steps.erase(self.model.buffers.saved_logits.part(slot as usize * each, each)?)
    }

    fn add_adapter(&mut self, id: AdapterId, adapter: Adapter) -> io::Result<()> {
        self.steps.settle()?;
        self.adapters.add(&self.stream, self.model.buffers.adapters, id, adapter.packed)
    }

    fn erase_adapter(&mut self, id: AdapterId) -> io::Result<()> {
        self.steps.erase(self.adapters.remove(self.model.buffers.adapters, id)?)
    }

    fn wipe(&mut self, blocks: Range<u32>, saved_logits: Range<u32>) -> io::Result<()> {
        self.deliver_blocks()?;
        self.steps.settle()?;
        self.steps.forget_tokens();
        let (description, buffers) = (self.description(), &self.model.buffers);
        for (span, range, each) in [
            (buffers.cache, blocks, description.block_bytes()),
            (buffers.saved_logits, saved_logits, 4 * description.vocab),
        ] {
            self.stream.zero(span.part(range.start as usize * each, range.len() * each)?)?;
        }
        buffers.working.iter().try_for_each(|&span| self.stream.zero(span))?;
        self.steps.read(buffers.answers.part(0, 0)?).map(drop)
    }
}

impl Drop for Cuda {
    /// Unmapping memory does not wait for the work that uses it.
    fn drop(&mut self) {
        let _ = self.steps.settle().and_then(|()| self.stream.wait());
    }
}

fn invalid(what: &'static str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, what)
}
