//! Who gets an engine's steps. These judge the order of events, never their time.

use super::*;

/// Holds the first step until the test has queued its jobs.
struct Held(mpsc::Receiver<()>);

impl Pace for Held {
    fn checkpoint(&mut self) -> usize {
        let _ = self.0.recv();
        1
    }

    fn rest(&mut self) {}
}

/// Runs the `heavy` jobs and then, as `user`, a short one. Returns the order in which all of them
/// finished, and their replies. The short one's is the last.
fn behind(settings: Settings, user: u64, heavy: impl Fn(&mut Cell)) -> (Vec<usize>, Vec<Reply>) {
    let (release, held) = mpsc::channel();
    let (outcome, served) = with_paced(&tiny(Q8), settings, Held(held), |cell| {
        heavy(cell);
        cell.user = user;
        cell.submit(greedy(prompt(0, 30), 2));
        // So little fits in the socket that, once these are written, the engine has read every job.
        rustix::net::sockopt::set_socket_send_buffer_size(cell.stream.get_ref(), 1).unwrap();
        (0..20).for_each(|_| cell.send(ToEngine::Cancel(u64::MAX), &[]));
        drop(release);
        cell.settle();
        (cell.finished.clone(), cell.replies.clone())
    });
    served.unwrap();
    outcome
}

#[test]
fn a_short_request_passes_a_long_prompt_even_one_that_fills_the_pool() {
    let long = || greedy(prompt(1, 4000), 8);
    let alone = with_engine(&tiny(Q8), ROOMY, |cell| cell.run(long()));
    for (settings, user) in [(ROOMY, 0), (ROOMY, 1), (room_for(251, ROOMY), 1)] {
        let (order, replies) = behind(settings, user, |cell| _ = cell.submit(long()));
        assert_eq!(order, [1, 0]);
        assert_eq!(replies[0], alone);
    }
}

#[test]
fn a_short_request_passes_more_choices_than_a_step_holds() {
    for user in [0, 1] {
        let choices = |cell: &mut Cell| _ = cell.submit_choices(greedy(prompt(1, 40), 150), 128);
        let (order, replies) = behind(ROOMY, user, choices);
        assert_eq!(order[0], 128);
        assert!(replies[..128].iter().all(|reply| reply.tokens == replies[0].tokens));
        assert_eq!(replies[0].tokens.len(), 150);
    }
}

#[test]
fn a_user_passes_another_users_many_requests_but_not_its_own() {
    let many = |cell: &mut Cell| (1..=100).for_each(|n| _ = cell.submit(greedy(prompt(n, 8), 150)));
    assert_eq!(behind(ROOMY, 1, many).0[0], 100);
    assert_ne!(behind(ROOMY, 0, many).0[0], 100);
}

#[test]
fn short_prompts_do_not_starve_a_long_one() {
    for users in [1, 3] {
        let (order, _) = behind(ROOMY, 0, |cell| {
            cell.submit(greedy(prompt(1, 400), 1));
            for number in 2..200 {
                cell.user = number % users;
                cell.submit(greedy(prompt(number, 90), 1));
            }
        });
        assert!(order[..100].contains(&0), "{order:?}");
    }
}
