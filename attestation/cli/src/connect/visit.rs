//! Goes through the replicas behind an address, and warns of each that it misses.

use std::path::Path;

use anchorite_client::{Attested, Error, Exchanged, Policy, Replicas, TenantKeys};
use anchorite_files::note;

use super::{Target, log::warn_of_weaknesses};
use crate::keys::saved_list;

pub struct Visit<'a> {
    replicas: Replicas<'a>,
    key_file: &'a Path,
    pub keys: &'a TenantKeys,
    pub missed: Vec<String>,
    said: Vec<String>,
}

impl<'a> Visit<'a> {
    pub fn new(target: &'a Target, keys: &'a TenantKeys, policy: &'a Policy) -> Self {
        let replicas = Replicas::new(&target.url, keys, policy);
        Self { replicas, key_file: &target.key, keys, missed: Vec::new(), said: Vec::new() }
    }

    /// Does not warn again of what an earlier visit missed.
    pub fn quiet_about(&mut self, said: Vec<String>) {
        self.said = said;
    }

    /// The replica that a proxy would use.
    pub async fn first_trusted(&mut self) -> Result<Attested, Error> {
        let mut errors = Vec::new();
        while let Some(replica) = self.replicas.next().await {
            match replica {
                Ok(mut cell) => {
                    errors.iter().for_each(|error| self.miss(error));
                    warn_of_weaknesses(cell.boot());
                    if carries_list(self.keys) {
                        exchange_lists(&mut cell, self.keys, self.key_file).await?;
                    }
                    return Ok(cell);
                }
                Err(error) => errors.push(error),
            }
        }
        let main = errors.remove(errors.iter().position(Error::is_distrust).unwrap_or(0));
        self.missed.push(main.to_string());
        errors.iter().for_each(|error| self.miss(error));
        Err(main)
    }

    /// Does the work in each replica that has not been visited, and returns what came of it.
    pub async fn the_rest<T>(
        &mut self,
        mut work: impl AsyncFnMut(&mut Attested) -> Result<T, Error>,
    ) -> Vec<T> {
        let mut outcomes = Vec::new();
        while let Some(replica) = self.replicas.next().await {
            let replica = replica.inspect(|cell| warn_of_weaknesses(cell.boot()));
            match async { work(&mut replica?).await }.await {
                Ok(outcome) => outcomes.push(outcome),
                Err(error) => self.miss(&error),
            }
        }
        outcomes
    }

    /// Refused replicas come once each. One that is down fails alike under each of its names.
    pub fn miss(&mut self, error: &Error) {
        let message = error.to_string();
        if error.is_distrust() || !self.missed.contains(&message) {
            if !self.said.contains(&message) {
                note!("warning: a replica is passed over: {message}");
            }
            self.missed.push(message);
        }
    }
}

/// False for a root that has never seen a list, whose appliance may be of a release that knows none.
pub fn carries_list(keys: &TenantKeys) -> bool {
    keys.credential().is_some() || keys.access_list().is_some()
}

/// Gives the cell the list that these keys carry, or saves the cell's beside their file.
pub async fn exchange_lists(
    cell: &mut Attested,
    keys: &TenantKeys,
    key_file: &Path,
) -> Result<Exchanged, Error> {
    let exchanged = cell.exchange_access_list(keys, keys.access_list()).await?;
    if let Some(list) = &exchanged.newer {
        saved_list::save_or_warn(key_file, &keys.public_key(), list);
    }
    Ok(exchanged)
}
