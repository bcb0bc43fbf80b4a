//! Decides who computes on how many cores, from weights and processor time alone.

use std::collections::BTreeMap;

/// An engine that has used this many core-seconds beyond its grants is stopped until it repays them.
const TOLERATED_OVERRUN: f64 = 0.05;
/// Forgiven each second, for the work of an engine that waits or rests.
const FREE_USE: f64 = 0.03;

#[derive(Default)]
pub struct Share {
    pub busy: bool,
    pub granted: u16,
    pub stopped: bool,
    weight: f64,
    /// Core-seconds granted, over the weight. The lowest is served first.
    served: f64,
    overrun: f64,
}

impl Share {
    fn competes(&self) -> bool {
        self.busy && !self.stopped
    }
}

pub struct Shares {
    cores: u16,
    /// By process id.
    pub engines: BTreeMap<u32, Share>,
}

impl Shares {
    pub fn new(cores: u16) -> Self {
        Self { cores, engines: BTreeMap::new() }
    }

    pub fn add(&mut self, pid: u32, weight: u8) {
        self.engines.insert(pid, Share { weight: weight.max(1).into(), ..Share::default() });
    }

    /// Accounts for the seconds since the last call, in which each engine used `used(pid)`.
    pub fn charge(&mut self, elapsed: f64, mut used: impl FnMut(u32) -> f64) {
        let competing: Vec<_> = self.engines.iter().filter(|(_, share)| share.competes()).collect();
        let rivals = competing.len();
        let rival_weight: f64 = competing.iter().map(|(_, share)| share.weight).sum();
        let least_served = competing.iter().map(|(_, share)| share.served).reduce(f64::min);
        for (&pid, share) in &mut self.engines {
            let granted = f64::from(share.granted) * elapsed;
            // Rest earns no credit, or a newcomer could shut the others out.
            share.served =
                share.served.max(least_served.unwrap_or_default()) + granted / share.weight;
            let fair =
                f64::from(self.cores) * share.weight / (share.weight + rival_weight) * elapsed;
            let allowed = if share.stopped { fair } else { granted + FREE_USE * elapsed };
            share.overrun = (share.overrun + used(pid) - allowed).max(0.0);
            if rivals == usize::from(share.competes()) {
                // Nobody else wanted the cores.
                share.overrun = 0.0;
            }
            share.stopped = share.overrun > if share.stopped { 0.0 } else { TOLERATED_OVERRUN };
        }
    }

    /// Each engine keeps the whole cores that its weight earns. The rest go round, a slice at a time.
    pub fn allot(&mut self, slice: f64) {
        let total: f64 =
            self.engines.values().filter(|share| share.competes()).map(|share| share.weight).sum();
        let mut spare = self.cores;
        for share in self.engines.values_mut() {
            let earned =
                if share.competes() { f64::from(self.cores) * share.weight / total } else { 0.0 };
            share.granted = (earned as u16).min(spare);
            spare -= share.granted;
        }
        let after_slice =
            |share: &Share| share.served + f64::from(share.granted) * slice / share.weight;
        for _ in 0..spare {
            let competing = self.engines.values_mut().filter(|share| share.competes());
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
        let mut shares = Shares::new(cores);
        for (pid, &(weight, busy)) in (0..).zip(engines) {
            shares.add(pid, weight);
            shares.engines.get_mut(&pid).unwrap().busy = busy;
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
