//! Steps that are planned ahead, on a CPU that takes them as a GPU does. It is exact, so replies can be compared.

use std::{
    collections::VecDeque, io, ops::Range, os::unix::net::UnixStream, thread, time::Duration,
};

use anchorite_cpu::{Cpu, Isa};
use anchorite_engine::{Member, testing::Unpaced};
use anchorite_model::{
    Backend, Batch, Checkpoint, Description, Limits,
    sampling::{LogitsRequest, Scored},
};
use anchorite_protocol::Precision;
use anchorite_wire::engine::{Finish, JobSpec, Sampling, ToEngine};

use crate::support::*;

struct Queued<'w> {
    cpu: Cpu<'w>,
    results: VecDeque<Vec<Option<Scored>>>,
    last_tokens: Vec<u32>,
    leaving: Vec<Vec<u8>>,
    steps_ahead: usize,
}

impl Backend for Queued<'_> {
    fn description(&self) -> &Description {
        self.cpu.description()
    }

    fn limits(&self) -> Limits {
        Limits { is_asynchronous: true, ..self.cpu.limits() }
    }

    fn blocks(&self) -> usize {
        self.cpu.blocks()
    }

    fn step(
        &mut self,
        batch: &Batch,
        requests: &[LogitsRequest],
        checkpoint: Checkpoint,
    ) -> io::Result<Vec<Option<Scored>>> {
        assert!(self.results.is_empty());
        self.cpu.step(batch, requests, checkpoint)
    }

    fn begin_step(&mut self, batch: &Batch, requests: &[LogitsRequest]) -> io::Result<()> {
        let mut known = Batch::default();
        for &(row, request) in batch.followers() {
            let (row, token) = (batch.rows()[row], self.last_tokens[request]);
            known.push(&[token], row.position as usize, &batch.tables()[row.table as usize..], 1);
            known.adapt(row.adapter);
        }
        let is_ahead = !known.rows().is_empty();
        assert_eq!(self.results.len(), usize::from(is_ahead));
        self.steps_ahead += usize::from(is_ahead);
        let results = self.cpu.step(if is_ahead { &known } else { batch }, requests, &mut || 1)?;
        self.last_tokens = results.iter().map(|it| it.as_ref().map_or(0, |it| it.token)).collect();
        self.results.push_back(results);
        Ok(())
    }

    fn end_step(&mut self, _: Checkpoint) -> io::Result<Vec<Option<Scored>>> {
        Ok(self.results.pop_front().unwrap())
    }

    fn read_blocks(
        &mut self,
        blocks: &[u32],
        take: &mut dyn FnMut(usize, &[u8]),
    ) -> io::Result<()> {
        self.cpu.read_blocks(blocks, take)
    }

    fn begin_reading(&mut self, blocks: &[u32]) -> io::Result<()> {
        self.cpu.read_blocks(blocks, &mut |_, bytes| self.leaving.push(bytes.into()))
    }

    fn end_reading(&mut self, take: &mut dyn FnMut(usize, &[u8])) -> io::Result<()> {
        self.leaving.drain(..).enumerate().for_each(|(index, bytes)| take(index, &bytes));
        Ok(())
    }

    fn write_block(&mut self, block: u32, bytes: &[u8]) -> io::Result<()> {
        self.cpu.write_block(block, bytes)
    }

    fn erase_block(&mut self, block: u32) -> io::Result<()> {
        self.cpu.erase_block(block)
    }

    fn erase_saved_logits(&mut self, slot: u32) -> io::Result<()> {
        self.cpu.erase_saved_logits(slot)
    }

    fn add_adapter(
        &mut self,
        id: u64,
        adapter: anchorite_model::adapter::Adapter,
    ) -> io::Result<()> {
        self.cpu.add_adapter(id, adapter)
    }

    fn erase_adapter(&mut self, id: u64) -> io::Result<()> {
        self.cpu.erase_adapter(id)
    }

    fn wipe(&mut self, blocks: Range<u32>, saved_logits: Range<u32>) -> io::Result<()> {
        assert!(self.results.is_empty(), "a wipe would miss the step that has begun");
        self.last_tokens.clear();
        self.cpu.wipe(blocks, saved_logits)
    }
}

/// Also gives the number of steps that were planned ahead.
fn with_two_cells<T>(
    weights: &[u8],
    blocks: usize,
    retention: Duration,
    test: impl FnOnce([Cell; 2]) -> T,
) -> (T, usize) {
    let kv_bytes = blocks as u64 * 4096;
    let cpu = Cpu::new(weights, Isa::detect(), 1, 2 * kv_bytes).unwrap();
    let (results, last_tokens, leaving) = Default::default();
    let (mut backend, mut members) =
        (Queued { cpu, results, last_tokens, leaving, steps_ahead: 0 }, Vec::new());
    let cells = [(); 2].map(|()| {
        let (ours, stream) = UnixStream::pair().unwrap();
        // The second is as a lane of the pooled engine.
        let adapter_bytes = if members.is_empty() { 1 << 30 } else { 0 };
        members.push(Member { stream, kv_bytes, adapter_bytes, export_blocks: true, retention });
        Cell::new(ours)
    });
    let value = thread::scope(|scope| {
        scope.spawn(|| {
            anchorite_engine::serve_on(&mut backend, 2, members.into_iter(), Unpaced(1)).unwrap()
        });
        test(cells)
    });
    (value, backend.steps_ahead)
}

fn sampled(seed: u64) -> JobSpec {
    let stop_tokens = (0..6).map(|token| token + 6 * seed as u32).collect();
    let sampling = Sampling { seed, ..Sampling::default() };
    JobSpec { sampling, stop_tokens, ..greedy(prompt(seed, 1 + 5 * seed as usize), 60) }
}

#[test]
fn planning_ahead_changes_no_reply_through_stops_preemption_wipes_and_a_neighbours_leaving() {
    let weights = tiny(Precision::Q8);
    let expected = with_engine(&weights, ROOMY, |cell| cell.run_all((0..12).map(sampled)));
    let ended = |finish| expected.iter().any(|reply| reply.finish == Some(finish));
    assert!(ended(Finish::Stop) && ended(Finish::Length));
    for (blocks, retention) in [(200, HOUR), (12, HOUR), (200, Duration::ZERO)] {
        let (replies, steps_ahead) =
            with_two_cells(&weights, blocks, retention, |[mut cell, mut neighbour]| {
                let [cancelled, _] =
                    [1, 2].map(|seed| neighbour.submit(greedy(prompt(seed, 3), 150)));
                (0..12).for_each(|seed| _ = cell.submit(sampled(seed)));
                cell.until(|cell| cell.replies[0].tokens.len() > 2 || !cell.finished.is_empty());
                neighbour.send(ToEngine::Cancel(cancelled as u64), &[]);
                cell.until(|cell| cell.finished.len() > 3);
                drop(neighbour);
                cell.settle();
                cell.replies
            });
        assert!(
            replies == expected && steps_ahead > 10,
            "{blocks} blocks, {steps_ahead} steps ahead"
        );
    }
}

#[test]
fn a_penalty_waits_for_the_token_before() {
    let weights = tiny(Precision::Q8);
    let sampling = Sampling { frequency_penalty: 1.0, ..Sampling::default() };
    let spec = JobSpec { sampling, ..greedy(prompt(1, 5), 30) };
    let expected = with_engine(&weights, ROOMY, |cell| cell.run(spec.clone()));
    assert_eq!(with_two_cells(&weights, 20, HOUR, |[mut cell, _]| cell.run(spec)), (expected, 0));
}

#[test]
fn a_step_that_is_planned_ahead_keeps_each_row_s_adapter_and_a_lane_without_a_quota_has_none() {
    use crate::adapters::{send_adapters, submit_under};
    let weights = tiny(crate::Bf16);
    let run = |cell: &mut Cell| {
        send_adapters(cell, &weights);
        (0..4).for_each(|adapter| _ = submit_under(cell, adapter, greedy(prompt(1, 9), 20)));
        cell.settle();
        cell.replies.clone()
    };
    let ([own, pooled], ahead) =
        with_two_cells(&weights, 64, HOUR, |cells| cells.map(|mut it| run(&mut it)));
    assert!(ahead > 10 && own == with_engine(&weights, ROOMY, run));
    assert!(pooled[0] == own[0] && pooled[1..].iter().all(|it| it.finish == Some(Finish::Failed)));
}
