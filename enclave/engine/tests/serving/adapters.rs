//! Jobs with adapters, beside jobs without.

use anchorite_loader::testing::tiny_adapter;
use anchorite_model::layout::Layout;

use super::*;

/// Sends three, of different ranks, as 1 to 3.
pub fn send_adapters(cell: &mut Cell, weights: &[u8]) {
    let model = Layout::read(weights).unwrap().description;
    for (number, rank) in [(1, 16), (2, 3), (3, 130)] {
        cell.send_adapter(number, &tiny_adapter(rank, number).pack(&model).unwrap().packed);
    }
}

/// Submits it in a scope of its own, as a cell would.
pub fn submit_under(cell: &mut Cell, adapter: u64, spec: JobSpec) -> usize {
    cell.scope = [adapter as u8; 32];
    cell.submit(JobSpec { adapter: Some(adapter).filter(|&it| it > 0), ..spec })
}

#[test]
fn three_adapters_and_the_base_in_one_batch_each_equal_their_solo_run_to_the_bit() {
    for weights in [Bf16, Q8, Q4].map(tiny) {
        let jobs = [(0, 40), (1, 40), (2, 40), (3, 40), (1, 7), (1, 230), (0, 3), (3, 1), (3, 2)];
        let run = |settings, jobs: &[(u64, usize)]| {
            with_engine(&weights, settings, |cell| {
                send_adapters(cell, &weights);
                for &(adapter, len) in jobs {
                    submit_under(cell, adapter, greedy(prompt(len as u64, len), 24));
                }
                cell.settle();
                Vec::from_iter(cell.replies.iter().map(|reply| reply.tokens.clone()))
            })
        };
        let solo = jobs.map(|job| run(Settings { threads: 1, ..ROOMY }, &[job]).remove(0));
        assert_eq!(run(ROOMY, &jobs), solo);
        assert_eq!(run(room_for(20, ROOMY), &jobs), solo, "with preemption");
        // The control: the first four have one prompt.
        assert!((0..4).all(|at| solo[at].len() == 24 && !solo[..at].contains(&solo[at])));
    }
}

#[test]
fn a_job_fails_whose_adapter_is_unknown_malformed_erased_or_over_the_quota() {
    let weights = tiny(Bf16);
    with_engine(&weights, ROOMY, |cell| {
        send_adapters(cell, &weights);
        cell.send_adapter(4, &[64u64.to_le_bytes(); 8].concat());
        cell.send_adapter(5, &(2u64 << 30).to_le_bytes());
        let running = submit_under(cell, 1, greedy(prompt(1, 5), 4000));
        cell.until(|cell| !cell.replies[running].tokens.is_empty());
        cell.send(ToEngine::EraseAdapter(1), &[]);
        (1..=6).for_each(|adapter| _ = submit_under(cell, adapter, greedy(prompt(1, 5), 2)));
        cell.settle();
        let failed = cell.replies.iter().map(|reply| reply.finish == Some(Finish::Failed));
        assert_eq!(Vec::from_iter(failed), [true, true, false, false, true, true, true]);
    });
}
