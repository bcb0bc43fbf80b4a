//! `usage users` asks each replica what the tenant's users have used.

use std::collections::BTreeMap;

use anchorite_protocol::usage::{Totals, UserTotals};
use anyhow::{Result, ensure};
use serde_json::json;

use crate::{
    connect::{Target, visit::Visit},
    keys::load_signing_keys,
    say, table,
};

#[derive(clap::Args)]
pub struct Users {
    #[command(flatten)]
    target: Target,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Print CSV
    #[arg(long, conflicts_with = "json")]
    csv: bool,
}

impl Users {
    pub async fn run(self) -> Result<()> {
        let (keys, policy) = (load_signing_keys(&self.target.key)?, self.target.policy()?);
        let mut visit = Visit::new(&self.target, &keys, &policy);
        let replicas = visit.the_rest(async |cell| cell.usage_by_user(&keys).await).await;
        ensure!(!replicas.is_empty(), "no replica has answered");
        let mut sums = BTreeMap::<_, Totals>::new();
        for UserTotals { user, model, totals } in replicas.iter().flat_map(|it| it.users.clone()) {
            sums.entry((user, model)).or_default().add(totals);
        }
        let rows = sums.iter().map(|((user, model), totals)| {
            ([user.as_deref().unwrap_or("(others)").to_owned(), model.clone()], *totals)
        });
        if self.json {
            let users =
                sums.into_iter().map(|((user, model), totals)| UserTotals { user, model, totals });
            say!("{}", json!({"replicas": replicas.len(), "users": users.collect::<Vec<_>>()}));
        } else if self.csv {
            say!("{}", table::csv(["user", "model"], rows)?.trim_end());
        } else {
            let rows = rows.map(|(names, totals)| {
                let names = names.map(|name| name.escape_debug().to_string());
                names.into_iter().chain(table::counts(&totals)).collect()
            });
            say!(
                "{}",
                table::text(&[&["USER", "MODEL"], &table::COUNTS[..]].concat(), rows).trim_end()
            );
        }
        ensure!(visit.missed.is_empty(), "the replicas that were passed over are not counted");
        Ok(())
    }
}
