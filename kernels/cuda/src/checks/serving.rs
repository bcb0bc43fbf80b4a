//! The real scheduler on the device, with stand-ins for its cells.

#[path = "../../../../enclave/engine/tests/support/mod.rs"]
mod support;

use std::os::unix::net::UnixStream;

use anchorite_engine::{Member, testing::Unpaced};
use anchorite_wire::engine::{Finish, JobSpec, Sampling, ToEngine};

use self::support::{Cell, HOUR, ROOMY, Reply, greedy, prompt, with_engine};
use super::*;

/// Serves a cell in each of `LANES` lanes, which have `blocks` blocks each.
fn with_cells<T, const LANES: usize>(blocks: usize, test: impl FnOnce([Cell; LANES]) -> T) -> T {
    let kv_bytes = (blocks * SMALL.block_bytes()) as u64;
    let weights = Weights::upload(&Gpu::open().unwrap(), &random_weights(&SMALL)).unwrap();
    let (mut cuda, mut members) =
        (Cuda::start(weights, Room::for_kv(LANES, kv_bytes)).unwrap(), Vec::new());
    let cells = [(); LANES].map(|()| {
        let (ours, stream) = UnixStream::pair().unwrap();
        members.push(Member {
            stream,
            kv_bytes,
            adapter_bytes: 0,
            export_blocks: true,
            retention: HOUR,
        });
        let mut cell = Cell::new(ours);
        cell.repeatable = false;
        cell
    });
    std::thread::scope(|scope| {
        scope.spawn(move || {
            anchorite_engine::serve_on(&mut cuda, LANES, members.into_iter(), Unpaced(1)).unwrap()
        });
        test(cells)
    })
}

/// Has the CPU score the whole exchange, since a near tie may send its own reply another way.
#[track_caller]
fn assert_plausible(prompt: Vec<u32>, reply: &Reply) {
    let panels =
        random_weights(&Uniform { format: Format::interleaved(NumberFormat::Bf16), ..SMALL });
    let tokens = prompt.iter().copied().chain(reply.tokens.iter().map(|choice| choice.0)).collect();
    let scoring = JobSpec { score_prompt: true, ..greedy(tokens, 0) };
    let scored = with_engine(&panels, ROOMY, |cell| cell.run(scoring)).prompt;
    let ours: Vec<_> =
        reply.prompt.iter().chain(&reply.tokens).flat_map(|choice| choice.1).collect();
    let theirs: Vec<_> =
        scored[scored.len() - ours.len()..].iter().flat_map(|choice| choice.1).collect();
    assert!(reply.finish == Some(Finish::Length) && !ours.is_empty());
    assert_close("a log probability", &ours, &theirs, 0.0, 0.1);
}

#[test]
#[ignore = "needs a driver"]
fn jobs_are_batched_preempted_scored_and_restored() {
    let spec = |seed: u64| JobSpec {
        sampling: Sampling { seed, top_p: 0.9, frequency_penalty: 0.3, ..Sampling::default() },
        score_prompt: seed == 3,
        ..greedy(prompt(seed, [1, 15, 17, 70, 33][seed as usize]), 20)
    };
    let store = with_cells(11, |[mut cell]| {
        for (seed, reply) in (0..).zip(cell.run_all((0..5).map(spec))) {
            assert_plausible(spec(seed).prompt, &reply);
        }
        std::mem::take(&mut cell.store)
    });
    with_cells(11, |[mut cell]| {
        cell.store = store;
        let reply = cell.run(JobSpec { score_prompt: false, ..spec(3) });
        assert_eq!(reply.cached, Some(64));
        assert_plausible(spec(3).prompt, &reply);
    });
}

#[test]
#[ignore = "needs a driver"]
fn steps_that_are_planned_ahead_get_the_tokens_chosen_before_them() {
    let spec = |seed: u64| JobSpec {
        sampling: Sampling { seed, ..Sampling::default() },
        ..greedy(prompt(seed, 3 + 6 * seed as usize), 12 + 9 * seed as u32)
    };
    with_cells(9, |[mut cell]| {
        for (seed, reply) in (0..).zip(cell.run_all((0..4).map(spec))) {
            assert_plausible(spec(seed).prompt, &reply);
        }
    });
}

#[test]
#[ignore = "needs a driver"]
fn a_lanes_logits_wait_for_their_mask_while_a_neighbour_comes_and_goes() {
    let constrained = |seed| JobSpec { constrained: true, ..greedy(prompt(seed, 20), 2) };
    let mask = |cell: &mut Cell, token: usize| {
        let mut allowed = vec![0; 9];
        allowed[token / 32] = 1 << (token % 32);
        cell.send(ToEngine::Mask { job: 0, allowed }, &[]);
    };
    with_cells(8, |[mut staying, mut leaving]| {
        for (cell, seed) in [(&mut staying, 1), (&mut leaving, 2)] {
            cell.submit(constrained(seed));
            // Once this has ended, the job before it has shelved its logits.
            let free = cell.submit(greedy(prompt(seed + 2, 5), 3));
            cell.until(|cell| cell.replies[free].finish.is_some());
            assert_plausible(prompt(seed + 2, 5), &cell.replies[free]);
        }
        // The engine closes a lane's stream only after wiping it.
        leaving.stream.get_ref().shutdown(std::net::Shutdown::Write).unwrap();
        std::io::copy(&mut leaving.stream, &mut std::io::sink()).unwrap();
        mask(&mut staying, 200);
        staying.until(|cell| !cell.replies[0].tokens.is_empty());
        mask(&mut staying, 7);
        staying.settle();
        assert!(staying.replies[0].tokens.iter().map(|choice| choice.0).eq([200, 7]));
        assert_plausible(prompt(1, 20), &staying.replies[0]);
    });
}
