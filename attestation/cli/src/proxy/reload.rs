//! Keeps a running proxy's policy in step with its file.

use std::{
    convert::Infallible,
    path::{Path, PathBuf},
    time::Duration,
};

use anchorite_client::{Client, Policy};
use anchorite_files::{self as files, note, one_line};
use anyhow::{Context, Result, ensure};
use tokio::{
    signal::unix::{Signal, SignalKind, signal},
    time,
};

use crate::stamp::{Stamp, stamp};

/// A file is read once two looks this far apart find it the same, so not while it is being written.
const LOOK_INTERVAL: Duration = Duration::from_millis(500);

pub struct PolicyFile {
    path: Option<PathBuf>,
    /// The file as it was when last read, well or not.
    read: Stamp,
    hangups: Signal,
}

impl PolicyFile {
    /// Call it before the policy is first read. From then on, SIGHUP does not end the process.
    pub fn watch(path: Option<&Path>) -> Result<Self> {
        let hangups = signal(SignalKind::hangup())?;
        Ok(Self { path: path.map(Into::into), read: stamp(path), hangups })
    }

    pub async fn follow(mut self, client: &Client) -> Infallible {
        let mut last_look = self.read;
        loop {
            let asked = time::timeout(LOOK_INTERVAL, self.hangups.recv()).await.is_ok();
            let look = stamp(self.path.as_deref());
            if asked || (look == last_look && look != self.read) {
                self.read = look;
                match client.reload_policy(self.load()) {
                    Ok(()) => note!("info: the policy is reloaded [policy_reloaded]"),
                    Err(error) => note!(
                        "error: the policy is NOT reloaded, and the old one still holds: {} \
                         [policy_invalid]",
                        one_line(&error)
                    ),
                }
            }
            last_look = look;
        }
    }

    fn load(&self) -> Result<Policy> {
        let path = self.path.as_deref().context("the proxy was started without --policy")?;
        let name = path.display();
        ensure!(self.read.is_some(), "{name} is missing, or is not a file that can be read twice");
        let policy = files::parse(path, Policy::from_file)?;
        // The start of a policy is often a valid policy too, and may be a weaker one.
        ensure!(stamp(Some(path)) == self.read, "{name} is still being written");
        Ok(policy)
    }
}
