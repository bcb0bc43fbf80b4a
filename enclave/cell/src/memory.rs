//! The memory that requests may hold. A cell that passed its limit of 2 GiB would end, and take
//! all its users' requests with it. What is not shared out here is for the tokenizer, connections,
//! and work that is measured only once it is done.

use std::{cell::Cell, rc::Rc, time::Duration};

use crate::failure::Failure;

pub const MIB: usize = 1 << 20;

pub struct Budget {
    used: Cell<usize>,
    limit: usize,
    /// On top of the limit, for small charges, so that large ones cannot shut them out.
    reserve: usize,
}

impl Budget {
    /// For bodies, until their requests are prepared.
    pub fn for_bodies() -> Rc<Self> {
        Rc::new(Self { used: Cell::new(0), limit: 320 * MIB, reserve: 32 * MIB })
    }

    /// For grammars, prompts and replies.
    pub fn for_requests() -> Rc<Self> {
        Rc::new(Self { used: Cell::new(0), limit: 896 * MIB, reserve: 128 * MIB })
    }

    pub fn used(&self) -> usize {
        self.used.get()
    }

    /// The caller has checked that there is room.
    pub fn charge(self: &Rc<Self>, bytes: usize) -> Charge {
        self.used.update(|used| used + bytes);
        Charge { budget: self.clone(), bytes }
    }
}

/// One request's part of a budget, until it is dropped.
pub struct Charge {
    budget: Rc<Budget>,
    bytes: usize,
}

impl Charge {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn resize(&mut self, bytes: usize) -> Result<(), Failure> {
        let Budget { used, limit, reserve } = &*self.budget;
        if bytes > *limit {
            let message = "the request needs more memory than a cell has; stream the reply, or \
                           lower `n`, `top_logprobs` or the size of its schemas";
            return Err(Failure::new(400, "limit_exceeded", message));
        }
        let total = used.get() - self.bytes + bytes;
        let is_small = bytes <= reserve / 32;
        if bytes > self.bytes && total > limit + if is_small { *reserve } else { 0 } {
            return Err(Failure::over_quota("memory for requests", Duration::ZERO));
        }
        used.set(total);
        self.bytes = bytes;
        Ok(())
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.budget.used.update(|used| used - self.bytes);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_budget_refuses_large_charges_and_leaves_room_for_small_ones() {
        let status = |outcome: Result<(), Failure>| outcome.err().map(|it| it.error.status());
        let budget = Budget::for_requests();
        let (mut large, mut small) = (budget.charge(0), budget.charge(0));
        assert_eq!(status(large.resize(897 * MIB)), Some(400));
        assert_eq!(status(large.resize(896 * MIB)), None);
        assert_eq!(status(small.resize(4 * MIB)), None);
        assert_eq!(status(small.resize(5 * MIB)), Some(429));
        assert_eq!(status(large.resize(895 * MIB)), None, "shrinking never fails");
        drop(large);
        assert_eq!(budget.used(), 4 * MIB);
    }
}
