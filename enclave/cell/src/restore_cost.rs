//! Whether to restore blocks or to compute them. A GPU may well do the second faster.

use std::{cell::Cell, time::Duration};

/// Fewer would measure the store's latency, and not its speed.
const LEAST_BLOCKS: usize = 4;

/// What one block of a model has lately taken to restore. Zero until that is known.
#[derive(Default)]
pub struct RestoreCost(Cell<Duration>);

impl RestoreCost {
    /// `computing` is the engine's own measurement for one block.
    pub fn choose_restore(&self, computing: Option<Duration>) -> bool {
        let is_faster = computing.is_none_or(|computing| self.0.get() <= computing);
        // A restore that is never tried is never measured, so the last measurement fades.
        self.0.update(|cost| if is_faster { cost } else { cost * 63 / 64 });
        is_faster
    }

    pub fn record(&self, blocks: usize, took: Duration) {
        if blocks >= LEAST_BLOCKS {
            self.0.set(took / blocks as u32);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slower_restore_is_skipped_but_tried_again_now_and_then() {
        let (cost, millis) = (RestoreCost::default(), Duration::from_millis);
        cost.record(1, millis(500));
        assert!(cost.choose_restore(Some(millis(1))));
        cost.record(100, millis(500));
        assert!(cost.choose_restore(None) && cost.choose_restore(Some(millis(5))));
        let skipped = (0..).take_while(|_| !cost.choose_restore(Some(millis(1)))).count();
        assert_eq!(skipped, 103);
    }
}
