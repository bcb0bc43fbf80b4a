//! The engine's side of its contract with the cell, on a tiny model.

mod adapters;
mod ahead;
mod sharing;
#[path = "../support/mod.rs"]
mod support;

use std::{io::Write, sync::mpsc, time::Duration};

use anchorite_engine::{
    Pace,
    testing::{Settings, Unpaced},
};
use anchorite_protocol::Precision::{Bf16, Q4, Q8};
use anchorite_wire::engine::*;
use support::*;

const BLOCK_BYTES: usize = 4096;
const EXPORTING: Settings = Settings { export_blocks: true, ..ROOMY };

fn room_for(blocks: usize, settings: Settings) -> Settings {
    Settings { kv_bytes: (blocks * BLOCK_BYTES) as u64, ..settings }
}

/// Changes the thread count at every checkpoint.
struct Erratic(fastrand::Rng);

impl Pace for Erratic {
    fn checkpoint(&mut self) -> usize {
        self.0.usize(1..=5)
    }

    fn rest(&mut self) {}
}

#[test]
fn output_is_the_same_whatever_the_batch_threads_or_cache() {
    let mut rng = fastrand::Rng::with_seed(1);
    let mut spec = |seed: u64| JobSpec {
        sampling: Sampling { seed, top_p: 0.9, frequency_penalty: 0.3, ..Sampling::default() },
        score_prompt: seed.is_multiple_of(5),
        // Prompts share prefixes, and some reach every share of the attention twice.
        ..greedy(
            prompt(seed % 3, [1, 15, 16, 17, 130, 700][seed as usize % 6] + rng.usize(..2)),
            50,
        )
    };
    let specs: Vec<_> = (0..14).map(&mut spec).collect();
    let output = |replies: Vec<Reply>| -> Vec<_> {
        replies.into_iter().map(|reply| Reply { cached: None, ..reply }).collect()
    };
    for precision in [Bf16, Q8, Q4] {
        let weights = tiny(precision);
        let alone = |spec: &JobSpec| {
            with_engine(&weights, Settings { threads: 1, ..ROOMY }, |cell| cell.run(spec.clone()))
        };
        let expected = output(specs.iter().map(alone).collect());
        assert!(expected.iter().all(|reply| reply.tokens.len() == 50));
        for settings in [ROOMY, room_for(49, ROOMY), room_for(52, EXPORTING)] {
            let (pace, settings) =
                (Erratic(fastrand::Rng::with_seed(2)), Settings { threads: 5, ..settings });
            let ((), served) = with_paced(&weights, settings, pace, |cell| {
                assert_eq!(output(cell.run_all(specs.clone())), expected);
                assert_eq!(output(cell.run_all(specs.clone())), expected);
            });
            served.unwrap();
        }
    }
}

#[test]
fn jobs_that_outgrow_the_pool_together_are_preempted_and_resumed() {
    let (weights, specs) = (tiny(Q8), || (0..80).map(|seed| greedy(prompt(seed, 10), 60)));
    let expected = with_engine(&weights, ROOMY, |cell| cell.run_all(specs()));
    assert_eq!(with_engine(&weights, room_for(12, ROOMY), |cell| cell.run_all(specs())), expected);
}

#[test]
fn a_prefix_is_reused_only_in_its_scope() {
    with_engine(&tiny(Q8), ROOMY, |cell| {
        assert_eq!(cell.run(greedy(prompt(1, 100), 1)).cached, Some(0));
        assert_eq!(cell.run(greedy(prompt(1, 100), 1)).cached, Some(96));
        assert_eq!(cell.run(greedy(prompt(1, 96), 1)).cached, Some(80));
        assert_eq!(cell.run(greedy([prompt(1, 40), prompt(2, 40)].concat(), 1)).cached, Some(32));
        assert_eq!(cell.run(greedy(prompt(1, 100)[16..].to_vec(), 1)).cached, Some(0));
        assert_eq!(
            cell.run(JobSpec { score_prompt: true, ..greedy(prompt(1, 100), 0) }).cached,
            Some(0)
        );
        cell.scope = [1; 32];
        assert_eq!(cell.run(greedy(prompt(1, 100), 1)).cached, Some(0));
        assert_eq!(cell.exports, 0);
    });
}

#[test]
fn exported_blocks_serve_another_engine() {
    let (weights, spec) = (tiny(Q8), || greedy(prompt(1, 2001), 8));
    let (cold, store) =
        with_engine(&weights, EXPORTING, |cell| (cell.run(spec()), cell.store.clone()));
    assert_eq!((cold.cached, store.len()), (Some(0), 125 + 1));
    let warm = |store| {
        with_engine(&weights, EXPORTING, |cell| {
            cell.store = store;
            cell.run(spec())
        })
    };
    assert_eq!(warm(store.clone()), Reply { cached: Some(2000), ..cold.clone() });
    // The control: the restored bytes are what the answer comes from.
    let blank = store.keys().map(|&digest| (digest, vec![0; BLOCK_BYTES])).collect();
    assert_ne!(warm(blank).tokens, cold.tokens);
}

#[test]
fn a_block_is_exported_once_and_before_it_is_evicted() {
    with_engine(&tiny(Q8), room_for(8, EXPORTING), |cell| {
        cell.run_all((0..5).map(|seed| greedy(prompt(seed, 100), 1)));
        assert_eq!((cell.exports, cell.store.len()), (30, 30 + 5));
        assert_eq!(cell.run(greedy(prompt(0, 100), 1)).cached, Some(99));
        assert_eq!(cell.exports, 30);
    });
}

#[test]
fn other_jobs_go_on_during_a_restore_and_a_bad_block_is_a_miss() {
    with_engine(&tiny(Q8), EXPORTING, |cell| {
        let slow = cell.submit(greedy(prompt(1, 100), 4));
        let (FromEngine::Want { blocks, .. }, _) = cell.read() else { panic!("no Want") };
        assert!(blocks.iter().map(|key| key.position).eq(0..6));
        assert!(blocks[0].parent == cell.scope && blocks[1].parent == blocks[0].digest);
        let other = cell.submit(greedy(prompt(2, 5), 4));
        cell.until(|cell| cell.replies[other].finish.is_some());
        assert_eq!(cell.replies[slow], Reply::default());
        for bytes in [BLOCK_BYTES, BLOCK_BYTES - 1, BLOCK_BYTES] {
            cell.send(ToEngine::Restored(slow as u64), &vec![0; bytes]);
        }
        cell.send(ToEngine::RestoreEnded(slow as u64), &[]);
        cell.settle();
        assert_eq!(cell.replies[slow].cached, Some(16));
    });
}

#[test]
fn a_job_that_is_preempted_during_its_restore_takes_no_block_for_another() {
    let (weights, spec) = (tiny(Q8), || greedy(prompt(1, 100), 4));
    let (cold, store) =
        with_engine(&weights, EXPORTING, |cell| (cell.run(spec()), cell.store.clone()));
    with_engine(&weights, room_for(7, EXPORTING), |cell| {
        let job = cell.submit(spec());
        let (FromEngine::Want { blocks, .. }, _) = cell.read() else { panic!("no Want") };
        let short = cell.submit(JobSpec { constrained: true, ..greedy(prompt(2, 5), 1) });
        cell.until(|cell| cell.replies[short].cached.is_some());
        cell.send(ToEngine::Restored(job as u64), &store[&blocks[0].digest]);
        cell.send(ToEngine::Cancel(short as u64), &[]);
        cell.until(|cell| cell.replies[short].finish.is_some());
        cell.send(ToEngine::Restored(job as u64), &store[&blocks[1].digest]);
        cell.send(ToEngine::RestoreEnded(job as u64), &[]);
        cell.settle();
        assert_eq!(cell.replies[job], cold);
    });
}

#[test]
fn a_busy_engine_exports_a_finished_jobs_blocks_and_then_forgets_them() {
    let cached_later = |settings, store_is_kept: bool| {
        with_engine(&tiny(Q8), settings, |cell| {
            cell.submit(JobSpec { constrained: true, ..greedy(prompt(2, 5), 1) });
            let run = |cell: &mut Cell| {
                let job = cell.submit(greedy(prompt(1, 100), 1));
                cell.until(|cell| cell.replies[job].finish.is_some());
                cell.replies[job].cached.unwrap()
            };
            run(cell);
            cell.until(|cell| cell.exports == 6);
            cell.store.retain(|_, _| store_is_kept);
            std::thread::sleep(Duration::from_secs(1));
            run(cell)
        })
    };
    let brief = Settings { retention: Duration::from_millis(200), ..EXPORTING };
    assert_eq!([cached_later(brief, false), cached_later(brief, true)], [0, 99]);
    assert_eq!(cached_later(EXPORTING, false), 96, "the control");
}

#[test]
fn a_cell_that_writes_without_reading_does_not_deadlock() {
    with_engine(&tiny(Q8), ROOMY, |cell| {
        // More replies than the socket and the engine's backlog hold.
        for seed in 0..16 {
            cell.submit(JobSpec { logprobs: Some(255), ..greedy(prompt(seed, 4), 500) });
        }
        for _ in 0..3000 {
            cell.send(ToEngine::Restored(99), &[0; 8 * BLOCK_BYTES]);
        }
        cell.settle();
        assert!(cell.replies.iter().all(|reply| reply.tokens.len() == 500));
    });
}

#[test]
fn a_constrained_job_waits_for_each_mask() {
    with_engine(&tiny(Q8), ROOMY, |cell| {
        let job = cell.submit(JobSpec { constrained: true, ..greedy(prompt(1, 20), 10) });
        for (count, token) in [7, 200, 33].into_iter().enumerate() {
            let free = cell.submit(greedy(prompt(2, 5), 3));
            cell.until(|cell| cell.replies[free].finish.is_some());
            assert_eq!(cell.replies[job].tokens.len(), count);
            let mut allowed = vec![0; 9];
            allowed[token / 32] = 1 << (token % 32);
            cell.send(ToEngine::Mask { job: job as u64, allowed }, &[]);
            cell.until(|cell| cell.replies[job].tokens.len() > count);
            assert_eq!(cell.replies[job].tokens[count].0, token as u32);
        }
        cell.send(ToEngine::Mask { job: job as u64, allowed: Vec::new() }, &[]);
        cell.settle();
        assert_eq!(cell.replies[job].finish, Some(Finish::Failed));
    });
}

#[test]
fn each_job_ends_for_its_own_reason() {
    let weights = tiny(Q8);
    let end = |reply: Reply| (reply.tokens.len(), reply.finish.unwrap());
    with_engine(&weights, room_for(4, ROOMY), |cell| {
        let third = cell.run(greedy(prompt(1, 9), 3)).tokens[2].0;
        assert_eq!(
            end(cell.run(JobSpec { stop_tokens: vec![third], ..greedy(prompt(1, 9), 9) })),
            (3, Finish::Stop)
        );
        assert_eq!(end(cell.run(greedy(prompt(1, 9), 0))), (0, Finish::Length));
        assert_eq!(end(cell.run(greedy(prompt(1, 60), u32::MAX))), (5, Finish::OverQuota));
        assert_eq!(end(cell.run(greedy(prompt(1, 60), 5))), (5, Finish::Length));
        assert_eq!(end(cell.run(greedy(prompt(1, 65), 1))), (0, Finish::TooLarge));
        let sampling = |sampling| JobSpec { sampling, ..greedy(vec![1], 1) };
        for malformed in [
            greedy(Vec::new(), 1),
            greedy(vec![259], 1),
            greedy(prompt(1, 4097), 1),
            sampling(Sampling { temperature: f32::NAN, ..Sampling::default() }),
            sampling(Sampling { repetition_penalty: 0.0, ..Sampling::default() }),
            sampling(Sampling { logit_bias: vec![(259, 1.0)], ..Sampling::default() }),
        ] {
            assert_eq!(end(cell.run(malformed)), (0, Finish::Failed));
        }
    });
    with_engine(&weights, ROOMY, |cell| {
        assert_eq!(end(cell.run(greedy(prompt(1, 4090), 100))), (6, Finish::Length));
    });
    with_engine(&weights, room_for(0, ROOMY), |cell| {
        assert_eq!(end(cell.run(greedy(vec![1], 1))), (0, Finish::TooLarge));
    });
}

#[test]
fn cancelling_ends_a_running_or_queued_job() {
    with_engine(&tiny(Q8), room_for(4, ROOMY), |cell| {
        let running = cell.submit(JobSpec { constrained: true, ..greedy(prompt(1, 60), 4) });
        let queued = cell.submit(greedy(prompt(2, 60), 4));
        let last = cell.submit(greedy(prompt(3, 60), 4));
        cell.until(|cell| cell.replies[running].cached.is_some());
        for job in [queued, running, running] {
            cell.send(ToEngine::Cancel(job as u64), &[]);
        }
        cell.settle();
        assert_eq!(
            cell.replies[queued],
            Reply { finish: Some(Finish::Cancelled), ..Reply::default() }
        );
        assert_eq!(cell.replies[running].finish, Some(Finish::Cancelled));
        assert_eq!(cell.replies[last].tokens.len(), 4);
    });
}

#[test]
fn a_stream_goes_on_beside_a_long_prompt() {
    with_engine(&tiny(Q8), ROOMY, |cell| {
        let stream = cell.submit(greedy(prompt(1, 4), 4000));
        let long = cell.submit(greedy(prompt(2, 2000), 1));
        cell.until(|cell| cell.replies[long].cached.is_some());
        let before = cell.replies[stream].tokens.len();
        cell.until(|cell| cell.replies[long].finish.is_some());
        assert!(cell.replies[stream].tokens.len() - before >= 2000 / 48);
    });
}

/// Reports each call: true for a checkpoint.
struct Watched(mpsc::Sender<bool>);

impl Pace for Watched {
    fn checkpoint(&mut self) -> usize {
        self.0.send(true).unwrap();
        1
    }

    fn rest(&mut self) {
        self.0.send(false).unwrap();
    }
}

#[test]
fn each_layer_has_a_checkpoint_and_an_idle_engine_rests() {
    let (sender, calls) = mpsc::channel();
    let (checkpoints, served) = with_paced(&tiny(Q8), ROOMY, Watched(sender), |cell| {
        cell.submit(greedy(prompt(1, 4), 10));
        calls
            .iter()
            .skip_while(|&checkpoint| !checkpoint)
            .take_while(|&checkpoint| checkpoint)
            .count()
    });
    served.unwrap();
    assert_eq!(checkpoints, 10 * 3);
}

#[test]
fn a_malformed_frame_or_malformed_weights_are_errors() {
    let ((), served) = with_paced(&tiny(Q8), ROOMY, Unpaced(1), |cell| {
        cell.stream.get_mut().write_all(&[255; 8]).unwrap();
    });
    assert_eq!(served.unwrap_err().to_string(), "oversized message");
    let ((), served) = with_paced(&tiny(Q8)[..5000], ROOMY, Unpaced(1), |_| {});
    assert_eq!(served.unwrap_err().to_string(), "malformed packed weights");
}

#[test]
fn a_tail_is_restored_as_far_as_its_tokens_agree_and_changes_no_bit() {
    let (weights, first) = (tiny(Q8), prompt(1, 45));
    let run = |store, prompt| {
        with_engine(&weights, EXPORTING, |cell| {
            cell.store = store;
            (cell.run(greedy(prompt, 1)), cell.store.clone())
        })
    };
    let (_, store) = run(Default::default(), first.clone());
    let changed = |at: usize| {
        Vec::from_iter(first.iter().enumerate().map(|(index, &it)| it ^ u32::from(index == at)))
    };
    let longer = [first.clone(), prompt(2, 30)].concat();
    for (prompt, cached) in [
        (first.clone(), 44),
        (longer, 45),
        (changed(38), 38),
        (changed(32), 32),
        (first[..32].into(), 31),
    ] {
        let (cold, _) = run(Default::default(), prompt.clone());
        assert_eq!(run(store.clone(), prompt).0, Reply { cached: Some(cached), ..cold });
    }
    // The control: the tail's bytes are what the answer comes from.
    let mut blank = store.clone();
    blank
        .values_mut()
        .filter(|bytes| bytes.len() > BLOCK_BYTES)
        .for_each(|bytes| bytes[..BLOCK_BYTES].fill(0));
    assert_ne!(run(blank, first.clone()).0.tokens, run(store, first).0.tokens);
}
