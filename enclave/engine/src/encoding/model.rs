//! From one input's tokens to its vector, with an encoder or with a decoder.

use std::io;

use anchorite_cpu::{Cpu, Encoder, Isa};
use anchorite_model::{
    BLOCK_TOKENS, Backend, Batch, Checkpoint, LEAST_OUTPUTS, encoder::EncoderLayout,
};
use anchorite_wire::engine::{Encoding, Finish, JobSpec, Pooling};

pub enum Model<'w> {
    Encoder(Box<Encoder<'w>>),
    Decoder(Box<Cpu<'w>>),
}

/// The vector, or why there is none.
type Outcome = Result<Vec<f32>, Finish>;

impl<'w> Model<'w> {
    /// Only a decoder needs `kv_bytes`, for the input that it is reading.
    pub fn open(weights: &'w [u8], threads: usize, kv_bytes: u64) -> io::Result<Self> {
        let isa = Isa::detect();
        Ok(match EncoderLayout::read(weights) {
            Some(layout) => Self::Encoder(Encoder::new(weights, layout, isa, threads)?.into()),
            None => Self::Decoder(Cpu::new(weights, isa, threads, kv_bytes)?.into()),
        })
    }

    pub fn encode(
        &mut self,
        job: &JobSpec,
        checkpoint: Checkpoint,
        is_wanted: &mut dyn FnMut() -> bool,
    ) -> io::Result<Outcome> {
        let Some(Encoding { token_types, pooling }) = &job.encoding else {
            return Ok(Err(Finish::Failed));
        };
        let mut pool = Pool { pooling: *pooling, vector: Vec::new(), rows: 0 };
        let stopped = match self {
            Self::Encoder(encoder) if !encoder.takes(&job.prompt, token_types) => {
                Some(Finish::Failed)
            }
            Self::Encoder(encoder) => {
                let states = encoder.run(&job.prompt, token_types, checkpoint, is_wanted)?;
                states.iter().for_each(|states| pool.add(states, encoder.width()));
                states.is_none().then_some(Finish::Cancelled)
            }
            Self::Decoder(cpu) => decode(cpu, &job.prompt, &mut pool, checkpoint, is_wanted)?,
        };
        Ok(stopped.map_or_else(|| Ok(pool.finish()), Err))
    }
}

/// Returns why it stopped, if it did so early.
fn decode(
    cpu: &mut Cpu,
    tokens: &[u32],
    pool: &mut Pool,
    checkpoint: Checkpoint,
    is_wanted: &mut dyn FnMut() -> bool,
) -> io::Result<Option<Finish>> {
    let model = cpu.description();
    let (hidden, blocks) = (model.hidden, tokens.len().div_ceil(BLOCK_TOKENS));
    let known = tokens.iter().all(|&token| (token as usize) < model.vocab);
    if !(known && (1..=model.context).contains(&tokens.len())) {
        return Ok(Some(Finish::Failed));
    } else if blocks > cpu.blocks() {
        return Ok(Some(Finish::TooLarge));
    }
    let (table, mut stopped) = (Vec::from_iter(0..blocks as u32), None);
    for (index, chunk) in tokens.chunks(LEAST_OUTPUTS).enumerate() {
        if !is_wanted() {
            stopped = Some(Finish::Cancelled);
            break;
        }
        let outputs = if pool.pooling == Pooling::Last { 1 } else { chunk.len() };
        let mut batch = Batch::default();
        batch.push(chunk, index * LEAST_OUTPUTS, &table, outputs);
        pool.add(cpu.states(&batch, checkpoint)?, hidden);
    }
    cpu.wipe(0..blocks as u32, 0..0)?;
    Ok(stopped)
}

struct Pool {
    pooling: Pooling,
    vector: Vec<f32>,
    rows: usize,
}

impl Pool {
    fn add(&mut self, states: &[f32], width: usize) {
        for state in states.chunks_exact(width) {
            if self.rows == 0 {
                self.vector = state.to_vec();
            } else {
                let join = |(kept, &new): (&mut f32, &f32)| match self.pooling {
                    Pooling::First => {}
                    Pooling::Last => *kept = new,
                    Pooling::Mean => *kept += new,
                    Pooling::Max => *kept = kept.max(new),
                };
                self.vector.iter_mut().zip(state).for_each(join);
            }
            self.rows += 1;
        }
    }

    fn finish(mut self) -> Vec<f32> {
        if self.pooling == Pooling::Mean {
            self.vector.iter_mut().for_each(|sum| *sum /= self.rows as f32);
        }
        self.vector
    }
}
