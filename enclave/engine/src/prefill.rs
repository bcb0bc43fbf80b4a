//! Whose prompt comes first in a step. Users take turns. A user's turns alternate between its
//! shortest prompt and its oldest, so that equal prompts go in order and none starves.

use std::collections::BTreeMap;

use anchorite_wire::engine::Owner;

use crate::sequence::Sequence;

#[derive(Clone, Copy)]
struct User {
    /// The lowest goes next.
    place: u64,
    oldest_is_owed: bool,
}

#[derive(Default)]
pub struct PrefillOrder {
    /// The place of the user who went last. It grows by 2, to leave one for newcomers before it.
    last: u64,
    users: BTreeMap<u64, User>,
}

impl PrefillOrder {
    /// `prompts` are oldest first.
    pub fn next<'a>(&mut self, prompts: impl Iterator<Item = &'a Sequence>) -> Option<Owner> {
        let mut requests: Vec<(Owner, usize)> = Vec::new();
        for job in prompts {
            match requests.iter_mut().find(|(owner, _)| *owner == job.owner) {
                Some((_, rows)) => *rows += job.pending(),
                None => requests.push((job.owner, job.pending())),
            }
        }
        let newcomer = User { place: self.last.saturating_sub(1), oldest_is_owed: false };
        let known = |user| (user, self.users.get(&user).copied().unwrap_or(newcomer));
        self.users = requests.iter().map(|(owner, _)| known(owner.user)).collect();

        let (oldest, _) =
            *requests.iter().min_by_key(|(owner, _)| self.users[&owner.user].place)?;
        let own = requests.iter().filter(|(owner, _)| owner.user == oldest.user);
        let (shortest, _) = *own.min_by_key(|(_, rows)| rows)?;
        let first = if self.users[&oldest.user].oldest_is_owed { oldest } else { shortest };
        self.last += 2;
        self.users.insert(oldest.user, User { place: self.last, oldest_is_owed: first != oldest });
        Some(first)
    }
}
