//! Downloads a model into the Hugging Face cache, in the layout that other tools share.

mod download;
mod server;

use std::{cell::Cell, env, fs, path::PathBuf};

use anchorite_files::{self as files, Readers, note};
use anchorite_protocol::model::{DESCRIPTION_FILES, EXTRA_FILES};
use anyhow::{Context, Result, bail, ensure};

use self::server::{Lookup, Server, Unreachable};
use crate::{
    extras::ADAPTER_CONFIG,
    shards::{SHARD_INDEX, SINGLE_FILE, is_plain_name, weight_files},
};

/// Where the cache notes that the hub said that a file does not exist.
const ABSENT: &str = ".no_exist";
/// Where we note that a mirror answered 404 without saying why. It is asked again whenever it can be.
const UNCONFIRMED: &str = ".no_exist_unconfirmed";

pub struct ModelId<'a> {
    pub repository: &'a str,
    /// A branch, a tag or a commit.
    revision: &'a str,
}

impl<'a> ModelId<'a> {
    pub fn parse(text: &'a str) -> Option<Self> {
        let (repository, revision) = text.split_once('@').unwrap_or((text, "main"));
        let (owner, name) = repository.split_once('/')?;
        let is_plain = revision.split('/').chain([owner, name]).all(is_plain_name);
        is_plain.then_some(Self { repository, revision })
    }
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

fn home() -> Result<PathBuf> {
    let cache = variable("XDG_CACHE_HOME")
        .map(PathBuf::from)
        .or_else(|| Some(env::home_dir()?.join(".cache")));
    variable("HF_HOME")
        .map(PathBuf::from)
        .or(cache.map(|cache| cache.join("huggingface")))
        .context("set HF_HOME to a folder for downloads")
}

/// One commit of one model.
pub struct Repository {
    server: Server,
    id: String,
    cache: PathBuf,
    commit: String,
    /// Set once the hub could not be reached for a model whose weights are in the cache.
    is_offline: Cell<bool>,
}

impl Repository {
    /// Fixes the commit, so that all files are of one version and a restart keeps the digest.
    pub fn open(id: &ModelId) -> Result<Self> {
        let hub = variable("HF_HUB_CACHE")
            .map_or_else(|| home().map(|home| home.join("hub")), |path| Ok(path.into()))?;
        let mut repository = Self {
            server: Server::from_environment()?,
            id: id.repository.into(),
            cache: hub.join(format!("models--{}", id.repository.replace('/', "--"))),
            commit: id.revision.replace('/', "%2F"),
            is_offline: Cell::new(false),
        };
        let is_commit =
            id.revision.len() == 40 && id.revision.bytes().all(|b| b.is_ascii_hexdigit());
        let pin = repository.cache.join("refs").join(id.revision);
        if let Some(commit) = fs::read_to_string(&pin).ok().filter(|it| is_plain_name(it.trim())) {
            repository.commit = commit.trim().into();
        } else if !(is_commit && repository.snapshot().join("config.json").exists()) {
            let server = &repository.server;
            let Lookup::Found(file) = server.look_up(&repository.path("config.json"), true)? else {
                bail!(
                    "{} has no such model, or no revision `{}` of it",
                    server.endpoint,
                    id.revision
                );
            };
            let commit = file.commit.filter(|commit| is_plain_name(commit));
            ensure!(
                !is_commit || commit.as_ref().is_none_or(|it| it.eq_ignore_ascii_case(id.revision)),
                "{} answered with another commit than {}",
                server.endpoint,
                id.revision
            );
            repository.commit = commit.unwrap_or(repository.commit);
            if !is_commit {
                files::replace(&pin, &repository.commit, Readers::Anyone)?;
            }
        }
        Ok(repository)
    }

    pub fn snapshot(&self) -> PathBuf {
        self.cache.join("snapshots").join(&self.commit)
    }

    fn path(&self, name: &str) -> String {
        format!("/{}/resolve/{}/{name}", self.id, self.commit)
    }

    pub fn fetch_description(&self) -> Result<()> {
        let mut names = DESCRIPTION_FILES.into_iter().chain(EXTRA_FILES).chain([ADAPTER_CONFIG]);
        names.try_for_each(|name| self.obtain(name).map(drop))
    }

    pub fn fetch_weights(&self) -> Result<()> {
        ensure!(
            self.obtain(SINGLE_FILE)? || self.obtain(SHARD_INDEX)?,
            "it has no safetensors weights"
        );
        for shard in weight_files(&self.snapshot())? {
            ensure!(self.obtain(&shard)?, "its file {shard} is missing");
        }
        Ok(())
    }

    fn has_weights(&self) -> bool {
        let shards = weight_files(&self.snapshot());
        shards.is_ok_and(|shards| shards.iter().all(|shard| self.snapshot().join(shard).exists()))
    }

    /// Whether the model has this file, which is then in the cache.
    fn obtain(&self, name: &str) -> Result<bool> {
        let note = |kind: &str| self.cache.join(kind).join(&self.commit).join(name);
        if self.snapshot().join(name).exists() {
            return Ok(true);
        } else if note(ABSENT).exists() {
            return Ok(false);
        }
        // A model that is in the cache needs no network, and waits for none.
        let was_missed = note(UNCONFIRMED).exists();
        let can_do_without =
            self.has_weights() && (was_missed || !DESCRIPTION_FILES.contains(&name));
        let lookup = match can_do_without && self.is_offline.get() {
            true => None,
            false => match self.server.look_up(&self.path(name), !(can_do_without && was_missed)) {
                Err(error) if can_do_without && error.is::<Unreachable>() => None,
                lookup => Some(lookup.with_context(|| name.to_owned())?),
            },
        };
        match lookup {
            Some(Lookup::Found(file)) => {
                let label = format!("{name} of {}", self.id);
                download::fetch(
                    &self.server,
                    &self.path(name),
                    &file,
                    &self.snapshot().join(name),
                    &label,
                )
                .with_context(|| name.to_owned())?;
                return Ok(true);
            }
            Some(Lookup::Absent) => files::replace(&note(ABSENT), "", Readers::Anyone)?,
            // The cache may be read-only, and the note only spares a warning.
            Some(Lookup::NotFound) => drop(files::replace(&note(UNCONFIRMED), "", Readers::Anyone)),
            None => {
                if !self.is_offline.replace(true) && !was_missed {
                    note!(
                        "warning: the hub cannot be asked, so the cached files of {} are taken to be all",
                        self.id
                    );
                }
            }
        }
        Ok(false)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_may_name_a_revision_and_never_leads_out_of_the_cache() {
        let parts = |text| ModelId::parse(text).map(|id| (id.repository, id.revision));
        assert_eq!(parts("a/b"), Some(("a/b", "main")));
        assert_eq!(parts("a/b@refs/pr/1"), Some(("a/b", "refs/pr/1")));
        for text in ["a", "a/b/c", "a/b@", "a/b@../x", "a/..@x", "a/b@x@y", "a/b@/x"] {
            assert_eq!(parts(text), None, "{text}");
        }
    }
}
