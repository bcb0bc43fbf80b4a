//! Changes the access list, and carries it to every replica.

use std::time::SystemTime;

use anchorite_client::{Attested, Policy, TenantKeys};
use anchorite_files::note;
use anchorite_protocol::{AccessList, Hex, UserQuota, user_id};
use anyhow::{Context, Result, ensure};
use clap::{ArgGroup, value_parser};

use crate::{
    connect::{Target, user_name, visit::Visit},
    evidence::date_or_time,
    keys::{self, List, saved_list},
    say,
};

#[derive(clap::Args)]
#[command(group(ArgGroup::new("what").required(true).multiple(true)))]
pub struct Revoke {
    #[command(flatten)]
    target: Target,
    /// End all that has been issued to this user or gateway so far. Repeat it for several
    #[arg(long, group = "what", value_name = "NAME", value_parser = user_name)]
    user: Vec<String>,
    /// End the one credential with this id, as `credential issue` printed it
    #[arg(long, group = "what", value_name = "ID")]
    credential: Vec<Hex<16>>,
    /// End everything that was issued before this date or time, or `now`
    #[arg(long, group = "what", value_name = "TIME", value_parser = time_or_now)]
    before: Option<SystemTime>,
}

fn time_or_now(text: &str) -> Result<SystemTime, &'static str> {
    if text == "now" { Ok(SystemTime::now()) } else { date_or_time(text) }
}

impl Revoke {
    pub async fn run(self) -> Result<()> {
        ensure!(
            self.before.is_none_or(|before| before <= SystemTime::now()),
            "--before is in the future, where it would also end what is issued next"
        );
        change(&self.target, |list| {
            // Credentials are dated in whole seconds, so a part of one counts as all of it.
            let through = |time: SystemTime| {
                let since = time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
                since.as_secs() + u64::from(since.subsec_nanos() > 0)
            };
            let now = through(SystemTime::now());
            for user in &self.user {
                // A credential that followed a revocation within its second is dated after it.
                list.users.insert(user_id(user), now.max(list.not_before_for(user) + 1));
            }
            list.credentials.extend(self.credential.iter().map(|&id| (id, now + 1)));
            list.not_before = list.not_before.max(self.before.map_or(0, through));
        })
        .await
    }
}

#[derive(clap::Args)]
#[command(group(ArgGroup::new("limits").required(true).multiple(true)))]
pub struct Quota {
    #[command(flatten)]
    target: Target,
    /// Whose quota this is. Without it, that of each user who has none of their own
    #[arg(long, value_name = "NAME", value_parser = user_name)]
    user: Vec<String>,
    /// A limit that is left out is lifted
    #[arg(long, group = "limits", value_name = "N", value_parser = value_parser!(u64).range(1..))]
    requests_per_minute: Option<u64>,
    /// Of prompts and replies together
    #[arg(long, group = "limits", value_name = "N", value_parser = value_parser!(u64).range(1..))]
    tokens_per_minute: Option<u64>,
    /// Running and queued together
    #[arg(long, group = "limits", value_name = "N", value_parser = value_parser!(u64).range(1..))]
    concurrent_requests: Option<u64>,
    /// Remove the quota. A user then has the default one
    #[arg(long, group = "limits", conflicts_with_all = ["requests_per_minute", "tokens_per_minute", "concurrent_requests"])]
    remove: bool,
}

impl Quota {
    pub async fn run(self) -> Result<()> {
        let mut quota = UserQuota::default();
        quota.requests_per_minute = self.requests_per_minute;
        quota.tokens_per_minute = self.tokens_per_minute;
        quota.concurrent_requests = self.concurrent_requests;
        change(&self.target, |list| {
            if self.user.is_empty() {
                list.default_quota = quota;
            }
            for id in self.user.iter().map(|user| user_id(user)) {
                if self.remove {
                    list.quotas.remove(&id)
                } else {
                    list.quotas.insert(id, quota)
                };
            }
        })
        .await
    }
}

/// Starts from every list that can be found, so that a lost or outdated file undoes no revocation.
async fn change(target: &Target, edit: impl FnOnce(&mut AccessList)) -> Result<()> {
    let (root, policy) = (keys::root(&keys::read(&target.key)?.identity)?, target.policy()?);
    let saved = saved_list::read(&target.key, &root.public_key())?;
    let keys = keys::stand_in(&root, saved.as_ref())?;
    let mut visit = Visit::new(target, &keys, &policy);
    let mut list = AccessList::default();
    saved.iter().chain(&collect(&mut visit).await).for_each(|known| list.merge(known));
    edit(&mut list);
    let list = root.sign_list(list, keys::unix_now())?;
    // First, so that no appliance can stop it.
    saved_list::save_or_warn(&target.key, &root.public_key(), &list);
    deliver(target, &keys::stand_in(&root, Some(&list))?, &policy, visit.missed).await
}

pub async fn sync(target: &Target) -> Result<()> {
    let (keys, policy) = (keys::load_signing_keys(&target.key)?, target.policy()?);
    let mut visit = Visit::new(target, &keys, &policy);
    let (found, missed) = (collect(&mut visit).await, visit.missed);
    let known: Vec<_> = keys.access_list().cloned().into_iter().chain(found).collect();
    let keys = known.iter().cloned().fold(keys, TenantKeys::with_access_list);
    let replaces = |newest: &List, other: &List| {
        newest.text() == other.text() || (newest.number > other.number && newest.covers(other))
    };
    if keys.access_list().is_some_and(|newest| !known.iter().all(|it| replaces(newest, it))) {
        return change(target, |_| ())
            .await
            .context("two access lists were signed apart, and must be merged");
    }
    keys.access_list()
        .inspect(|list| saved_list::save_or_warn(&target.key, &keys.public_key(), list));
    deliver(target, &keys, &policy, missed).await
}

async fn collect(visit: &mut Visit<'_>) -> Vec<List> {
    let keys = visit.keys;
    let exchanges = visit.the_rest(async |cell| cell.exchange_access_list(keys, None).await).await;
    exchanges.into_iter().filter_map(|exchange| exchange.newer).collect()
}

/// `said` are the misses that the user has been told of.
async fn deliver(
    target: &Target,
    keys: &TenantKeys,
    policy: &Policy,
    said: Vec<String>,
) -> Result<()> {
    let (list, mut visit) = (keys.access_list(), Visit::new(target, keys, policy));
    visit.quiet_about(said);
    // The second exchange reads the list back, since another may have the same number.
    let exchange = async |cell: &mut Attested| {
        cell.exchange_access_list(keys, list).await?;
        cell.exchange_access_list(keys, None).await
    };
    let (reached, number) = (visit.the_rest(exchange).await, list.map_or(0, |list| list.number));
    ensure!(
        reached.iter().all(|it| it.newer.as_ref().map(List::text) == list.map(List::text)),
        "a replica has been given another access list meanwhile; run this again"
    );
    match reached.len() {
        0 => {}
        _ if list.is_none() => say!("The tenant has no access list."),
        1 => say!("Access list {number} is in force on 1 replica."),
        count => say!("Access list {number} is in force on {count} replicas."),
    }
    if reached.iter().any(|exchange| !exchange.stored) {
        note!(
            "warning: a host has not stored the list, so after a restart it waits for a client to bring it"
        );
    }
    ensure!(
        visit.missed.is_empty(),
        "a replica lacks the access list. Clients that have seen the list bring it there, as does \
         `credential sync` with a copy of {} beside its --key",
        saved_list::path_beside(&target.key).display()
    );
    Ok(())
}
