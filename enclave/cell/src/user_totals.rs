//! What each user has used in this boot. Between cells the vault keeps it, sealed under a key that
//! only the supervisor hands on, so no other process can read a name.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    rc::Rc,
    time::Duration,
};

use anchorite_protocol::{
    Role,
    usage::{ByUser, Totals, UserTotals},
};
use anchorite_wire::blocks::Slot;
use tokio::{sync::OnceCell, time};

use crate::{CellState, auth::Signer, http, seal};

/// Pairs of a user and a model. Any more are counted together.
const MAX_ROWS: usize = 10_000;
/// What a cell that crashes can lose.
const SAVE_INTERVAL: Duration = Duration::from_secs(10);
const SMALLEST_SAVED: usize = 64 << 10;

/// A user, and a model's place among the tenant's.
type Row = (Option<String>, usize);

#[derive(Default)]
pub struct TotalsByUser {
    rows: RefCell<BTreeMap<Row, Totals>>,
    changed: Cell<bool>,
    loaded: OnceCell<()>,
}

impl TotalsByUser {
    pub fn add(&self, user: Option<&str>, model: usize, used: Totals) {
        let (mut rows, row) = (self.rows.borrow_mut(), (user.map(str::to_owned), model));
        let row =
            if rows.len() < MAX_ROWS || rows.contains_key(&row) { row } else { (None, model) };
        rows.entry(row).or_default().add(used);
        self.changed.set(true);
    }
}

/// Adds what the boot's earlier cells counted, once.
async fn load(cell: &CellState) {
    let recall = async || {
        let sealed = cell.blocks.recall(Slot::UserTotals).await.unwrap_or_default();
        let plain =
            seal::open_slot(&cell.start.totals_key, cell.tenant, Slot::UserTotals, sealed.into());
        let rows = plain.and_then(|plain| postcard::from_bytes::<Vec<(Row, Totals)>>(&plain).ok());
        for ((user, model), totals) in rows.into_iter().flatten() {
            cell.user_totals.add(user.as_deref(), model, totals);
        }
    };
    cell.user_totals.loaded.get_or_init(recall).await;
}

pub async fn save(cell: &CellState) -> Option<()> {
    cell.user_totals.changed.get().then_some(())?;
    load(cell).await;
    cell.user_totals.changed.set(false);
    let mut plain = postcard::to_stdvec(&Vec::from_iter(&*cell.user_totals.rows.borrow())).ok()?;
    plain.resize(plain.len().max(SMALLEST_SAVED).next_power_of_two(), 0);
    let sealed = seal::seal_slot(&cell.start.totals_key, cell.tenant, Slot::UserTotals, &plain)?;
    cell.blocks.keep(Slot::UserTotals, sealed).await
}

pub async fn save_regularly(cell: Rc<CellState>) {
    loop {
        time::sleep(SAVE_INTERVAL).await;
        save(&cell).await;
    }
}

/// A member sees only its own.
pub async fn answer(cell: &CellState, signer: Signer) -> http::Response {
    load(cell).await;
    let only = signer.as_ref().filter(|it| it.role == Role::Member).map(|it| &it.user);
    let totals = || {
        let rows = cell.user_totals.rows.borrow();
        let shown = rows.iter().filter(|((user, _), _)| only.is_none() || user.as_ref() == only);
        let users = shown.filter_map(|((user, model), &totals)| {
            let model = cell.start.models.get(*model)?.name.clone();
            Some(UserTotals { user: user.clone(), model, totals })
        });
        ByUser { users: users.collect() }
    };
    cell.list_replies.reply(&signer, totals).await
}
