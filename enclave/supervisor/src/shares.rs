//! Decides who computes on how many cores, from weights and processor time alone.
//!
//! Engines that outnumber the cores would each fetch all the weights from memory for every token.
//! So they wait for each other, and then take one step together: a round. The first to read a
//! layer's weights leaves them in the processor's cache for the rest.

use std::collections::BTreeMap;

use anchorite_protocol::TenantId;
use anchorite_wire::control::{CoreGrant, EngineActivity};

/// An engine that has used this many core-seconds beyond its grants is stopped until it repays them.
const TOLERATED_OVERRUN: f64 = 0.05;
/// Forgiven each second, for the work of an engine that waits or rests.
const FREE_USE: f64 = 0.03;
/// An engine that is this many core-seconds ahead of the least served sits a round out.
const TOLERATED_LEAD: f64 = 0.03;
/// No round lasts more seconds than this, and one that most have finished lasts half as long again.
const LONGEST_ROUND: f64 = 0.25;
const STRAGGLING: f64 = 1.5;
/// An engine that does not finish a round in time is kept out of rounds for this many seconds.
const ROUND_BAN_SECONDS: f64 = 0.5;

#[derive(Default)]
pub struct Share {
    pub activity: EngineActivity,
    pub stopped: bool,
    granted: u16,
    in_round: bool,
    banned_for: f64,
    tenant: Option<TenantId>,
    tenant_weight: f64,
    /// This engine's part of that.
    weight: f64,
    /// Core-seconds, over the weight. The lowest is served first.
    served: f64,
    overrun: f64,
}

impl Share {
    fn competes(&self) -> bool {
        self.activity != EngineActivity::Idle && !self.stopped
    }

    fn takes_slices(&self) -> bool {
        self.activity == EngineActivity::Busy && !self.stopped
    }

    fn awaits_round(&self) -> bool {
        self.activity == EngineActivity::AwaitingRound && !self.stopped && !self.in_round
    }
}

#[derive(Default)]
struct Round {
    number: u32,
    members: usize,
    age: f64,
    limit: f64,
}

pub struct Shares {
    cores: u16,
    read_in_step: bool,
    crowded: bool,
    round: Round,
    /// By process id.
    pub engines: BTreeMap<u32, Share>,
}

impl Shares {
    pub fn new(cores: u16, read_in_step: bool) -> Self {
        Self {
            cores,
            read_in_step,
            crowded: false,
            round: Round::default(),
            engines: BTreeMap::new(),
        }
    }

    pub fn add(&mut self, pid: u32, tenant: Option<TenantId>, weight: i32) {
        self.engines.insert(pid, Share { tenant, ..Share::default() });
        self.set_weight(pid, weight);
    }

    pub fn set_weight(&mut self, pid: u32, weight: i32) {
        self.engines.entry(pid).and_modify(|share| share.tenant_weight = weight.max(1).into());
        self.divide_weights();
    }

    /// A tenant gains no cores by keeping the engines of several models busy.
    fn divide_weights(&mut self) {
        let mut busy = BTreeMap::<TenantId, f64>::new();
        for tenant in self.those(Share::competes).filter_map(|share| share.tenant) {
            *busy.entry(tenant).or_default() += 1.0;
        }
        for share in self.engines.values_mut() {
            let engines = share.tenant.and_then(|tenant| busy.get(&tenant));
            share.weight = share.tenant_weight / engines.unwrap_or(&1.0);
        }
    }

    /// Records an engine's activity. Any report also ends its part in a round.
    pub fn record_activity(&mut self, pid: u32, activity: EngineActivity) {
        self.engines
            .entry(pid)
            .and_modify(|share| (share.activity, share.in_round) = (activity, false));
    }

    pub fn grant(&self, share: &Share) -> CoreGrant {
        let in_rounds = self.crowded && share.banned_for <= 0.0;
        CoreGrant {
            cores: share.granted,
            in_rounds,
            round: share.in_round.then_some(self.round.number),
        }
    }

    fn those(&self, test: fn(&Share) -> bool) -> impl Iterator<Item = &Share> {
        self.engines.values().filter(move |share| test(share))
    }

    fn least_served(&self, test: fn(&Share) -> bool) -> Option<f64> {
        self.those(test).map(|share| share.served).reduce(f64::min)
    }

    /// Accounts for the seconds since the last call, in which each engine used `used(pid)`.
    pub fn charge(&mut self, elapsed: f64, mut used: impl FnMut(u32) -> f64) {
        let rivals = self.those(Share::competes).count();
        let rival_weight: f64 = self.those(Share::competes).map(|share| share.weight).sum();
        let least_served = self.least_served(Share::competes).unwrap_or_default();
        let in_round = self.those(|share| share.in_round).count();
        self.round.age += elapsed;
        for (&pid, share) in &mut self.engines {
            let (used, granted) = (used(pid), f64::from(share.granted) * elapsed);
            // The members of a round divide its cores, and pay for their part even if they sleep.
            let part = if share.in_round {
                (f64::from(self.cores) / in_round as f64).min(1.0)
            } else {
                1.0
            };
            // Rest earns no credit, or a newcomer could shut the others out.
            share.served = share.served.max(least_served) + granted * part / share.weight;
            share.banned_for -= elapsed;

            let fair =
                f64::from(self.cores) * share.weight / (share.weight + rival_weight) * elapsed;
            // The first in a round waits for memory on behalf of all, so it may use twice its part.
            let allowed = if share.stopped {
                fair
            } else {
                granted * (2.0 * part).min(1.0) + FREE_USE * elapsed
            };
            share.overrun = (share.overrun + used - allowed).max(0.0);
            if rivals == usize::from(share.competes()) {
                // Nobody else wanted the cores.
                share.overrun = 0.0;
            }
            share.stopped = share.overrun > if share.stopped { 0.0 } else { TOLERATED_OVERRUN };
        }
    }

    pub fn allot(&mut self, slice: f64) {
        self.divide_weights();
        self.crowded = self.read_in_step && self.those(Share::competes).count() > self.cores.into();
        self.end_round();
        if !self.engines.values().any(|share| share.in_round) {
            self.begin_round();
        }
        let in_round = self.those(|share| share.in_round).count();
        self.share_out(usize::from(self.cores).saturating_sub(in_round) as u16, slice);
    }

    /// An engine that is too slow is banned from rounds for a while, and goes on in time slices.
    fn end_round(&mut self) {
        if 2 * self.those(|share| share.in_round).count() < self.round.members {
            self.round.limit = self.round.limit.min(STRAGGLING * self.round.age + 0.002);
        }
        let overdue = self.round.age > self.round.limit;
        for share in self.engines.values_mut() {
            if share.in_round && (overdue || share.stopped) {
                share.banned_for = ROUND_BAN_SECONDS;
            }
            if share.activity == EngineActivity::AwaitingRound
                && (!self.crowded || share.banned_for > 0.0)
            {
                (share.activity, share.in_round) = (EngineActivity::Busy, false);
            }
        }
    }

    /// A round starts when an engine that waits for one is the least served.
    fn begin_round(&mut self) {
        let Some(least) = self.least_served(Share::awaits_round) else { return };
        if self.least_served(Share::takes_slices).is_some_and(|other| other < least) {
            return;
        }
        for share in self.engines.values_mut().filter(|share| share.awaits_round()) {
            share.in_round = (share.served - least) * share.weight <= TOLERATED_LEAD;
        }
        let members = self.those(|share| share.in_round).count();
        self.round = Round {
            number: self.round.number.wrapping_add(1),
            members,
            age: 0.0,
            limit: LONGEST_ROUND,
        };
    }

    /// Each engine keeps the whole cores that its weight earns. The rest go round, a slice at a time.
    fn share_out(&mut self, cores: u16, slice: f64) {
        let total: f64 = self.those(Share::takes_slices).map(|share| share.weight).sum();
        let mut spare = cores;
        for share in self.engines.values_mut() {
            let earned =
                if share.takes_slices() { f64::from(cores) * share.weight / total } else { 0.0 };
            share.granted = (earned as u16).min(spare);
            spare -= share.granted;
            share.granted += u16::from(share.in_round);
        }
        let after_slice =
            |share: &Share| share.served + f64::from(share.granted) * slice / share.weight;
        for _ in 0..spare {
            let competing = self.engines.values_mut().filter(|share| share.takes_slices());
            if let Some(next) = competing.min_by(|a, b| after_slice(a).total_cmp(&after_slice(b))) {
                next.granted += 1;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SLICE: f64 = 0.01;

    /// The mean cores that each engine uses. `rogue` takes all that it can unless it is stopped.
    fn simulate(cores: u16, engines: &[(u8, bool)], rogue: Option<u32>) -> Vec<f64> {
        let mut shares = Shares::new(cores, true);
        for (pid, &(weight, busy)) in (0..).zip(engines) {
            shares.add(pid, None, weight.into());
            shares.record_activity(
                pid,
                if busy { EngineActivity::Busy } else { EngineActivity::Idle },
            );
        }
        let mut totals = vec![0.0; engines.len()];
        for _ in 0..2000 {
            shares.allot(SLICE);
            assert!(shares.engines.values().map(|share| share.granted).sum::<u16>() <= cores);
            let uses = |(&pid, share): (&u32, &Share)| match rogue == Some(pid) && !share.stopped {
                true => f64::from(cores),
                false => f64::from(share.granted),
            };
            let used: Vec<f64> = shares.engines.iter().map(uses).collect();
            shares.charge(SLICE, |pid| used[pid as usize] * SLICE);
            totals.iter_mut().zip(used).for_each(|(total, used)| *total += used / 2000.0);
        }
        totals.iter().map(|cores| (cores * 10.0).round() / 10.0).collect()
    }

    #[test]
    fn cores_follow_the_weights_of_busy_engines() {
        assert_eq!(simulate(8, &[(1, true), (9, false)], None), [8.0, 0.0]);
        assert_eq!(simulate(2, &[(3, true), (1, true)], None), [1.5, 0.5]);
        assert_eq!(simulate(2, &[(1, true); 5], None), [0.4; 5]);
        assert_eq!(simulate(7, &[(1, true), (2, true), (7, true)], None), [0.7, 1.4, 4.9]);
    }

    #[test]
    fn the_engines_of_one_tenant_share_its_weight() {
        let granted = |tenants: [&str; 3]| {
            let mut shares = Shares::new(12, true);
            for (pid, tenant) in (0..).zip(tenants) {
                shares.add(pid, tenant.repeat(32).parse().ok(), 1);
                shares.record_activity(pid, EngineActivity::Busy);
            }
            shares.allot(SLICE);
            Vec::from_iter(shares.engines.values().map(|share| share.granted))
        };
        assert_eq!(granted(["a", "a", "b"]), [3, 3, 6]);
        assert_eq!(granted(["a", "b", "c"]), [4, 4, 4], "the control");
    }

    /// Runs engines whose steps each need 4 ms of one core; `sleeper` never finishes its own.
    /// Returns each one's steps in ten seconds, and how many of those were in rounds.
    fn decode(weights: &[i32], sleeper: Option<u32>) -> Vec<(f64, f64)> {
        const TICK: f64 = 0.0005;
        let mut shares = Shares::new(2, true);
        for (pid, &weight) in (0..).zip(weights) {
            shares.add(pid, None, weight);
            shares.record_activity(pid, EngineActivity::Busy);
        }
        let (mut work, mut steps) = (vec![0.0; weights.len()], vec![(0.0, 0.0); weights.len()]);
        for _ in 0..20_000 {
            shares.allot(SLICE);
            let grants: Vec<_> = shares.engines.values().map(|share| shares.grant(share)).collect();
            let awake = |pid: u32| {
                f64::from(grants[pid as usize].cores) * f64::from(u8::from(sleeper != Some(pid)))
            };
            let demand: f64 = (0..weights.len() as u32).map(awake).sum();
            let used = |pid| awake(pid) * TICK * (2.0 / demand).min(1.0);
            shares.charge(TICK, used);
            for (pid, grant) in (0..).zip(&grants) {
                let (work, steps) = (&mut work[pid as usize], &mut steps[pid as usize]);
                *work += used(pid);
                if *work >= 0.004 {
                    (*work, *steps) = (
                        0.0,
                        (steps.0 + 1.0, steps.1 + f64::from(u8::from(grant.round.is_some()))),
                    );
                    shares.record_activity(
                        pid,
                        if grant.in_rounds {
                            EngineActivity::AwaitingRound
                        } else {
                            EngineActivity::Busy
                        },
                    );
                } else if sleeper == Some(pid) && grant.in_rounds && grant.round.is_none() {
                    shares.record_activity(pid, EngineActivity::AwaitingRound);
                }
            }
        }
        steps
    }

    #[test]
    fn rounds_keep_to_the_weights() {
        let steps = decode(&[1, 1, 1, 1, 2], None);
        assert!(steps.iter().all(|(all, in_rounds)| *in_rounds > 0.95 * all), "{steps:?}");
        assert!((1.8..2.2).contains(&(steps[4].0 / steps[0].0)), "{steps:?}");
    }

    #[test]
    fn an_engine_that_sleeps_in_its_rounds_costs_the_others_no_more_than_one_that_works() {
        let (honest, with_sleeper) = (decode(&[1; 6], None), decode(&[1; 6], Some(0)));
        assert!(
            with_sleeper[1..].iter().all(|(all, _)| *all >= 0.9 * honest[1].0),
            "{with_sleeper:?} {honest:?}"
        );
    }

    #[test]
    fn an_engine_that_ignores_its_slices_gains_nothing_by_it() {
        for claims_to_be_busy in [true, false] {
            let engines = [(1, claims_to_be_busy), (1, true), (1, true), (1, true)];
            let used = simulate(2, &engines, Some(0));
            assert!(used[1..].iter().all(|&honest| honest >= used[0].max(0.5)), "{used:?}");
        }
        assert_eq!(
            simulate(2, &[(1, false), (1, false)], Some(0)),
            [2.0, 0.0],
            "alone, it is let be"
        );
    }
}
