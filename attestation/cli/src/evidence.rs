//! `verify` judges a live appliance, and `evidence check` a folder.

use std::{
    fmt::Display,
    fs,
    path::{Path, PathBuf},
    time::SystemTime,
};

use anchorite_client::{Error, Unverified};
use anchorite_files::{self as files, Readers, one_line};
use anchorite_verify::{
    Appraisal, Attestation, Files, MAX_EVIDENCE_FILE_BYTES, check_evidence, save_evidence,
};
use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use crate::{
    Passed,
    connect::{
        Target, load_policy,
        visit::{carries_list, exchange_lists},
    },
    keys::load_signing_keys,
    say,
};

const MAX_FILES: usize = 256;
const MAX_DEPTH: usize = 3;

#[derive(clap::Args)]
pub struct Verify {
    #[command(flatten)]
    target: Target,
    /// Print the verdict as JSON
    #[arg(long)]
    json: bool,
    /// If accepted, write this boot's CA, for curl and other stock HTTPS clients
    #[arg(long, value_name = "FILE")]
    save_ca: Option<PathBuf>,
    /// If accepted, write the evidence to a new folder, for `evidence check`
    #[arg(long, value_name = "DIR")]
    save_evidence: Option<PathBuf>,
}

impl Verify {
    pub async fn run(self) -> Result<Passed> {
        show(self.appraise().await, self.json, Appraisal::to_json, Appraisal::accepted)
    }

    async fn appraise(&self) -> Result<Appraisal> {
        let (keys, policy) = (load_signing_keys(&self.target.key)?, self.target.policy()?);
        let connection = Unverified::connect(&self.target.url, keys.tenant_id()).await?;
        let mut connection = match connection.verify(&keys, &policy).await {
            Err(Error::Refused(appraisal)) => return Ok(*appraisal),
            outcome => outcome?,
        };
        // After a restart, this is what lets the cell take the tokens of those who verify nothing.
        if let Err(error) = exchange_lists(&mut connection, &keys, &self.target.key).await
            && carries_list(&keys)
        {
            anchorite_files::note!("warning: the appliance does not take this --key: {error}");
        }
        let boot = connection.boot();
        if let Some(folder) = &self.save_evidence {
            let now = save(boot.attestation(), folder)?;
            anchorite_files::note!(
                "To check it again: anchorite evidence check {} --at {now} --policy FILE",
                folder.display()
            );
        }
        if let Some(path) = &self.save_ca {
            let other = fs::metadata(path).is_ok_and(|file| file.is_file() && file.len() > 0)
                && !files::read_up_to(path, 64)?.starts_with(b"-----BEGIN CERTIFICATE");
            ensure!(!other, "{} is not a certificate, and is left as it is", path.display());
            files::replace(path, &boot.ca_pem(), Readers::Anyone)?;
        }
        Ok(boot.appraisal().clone())
    }
}

/// Returns the time, which it saves too: certificates and collateral expire, so a later check must
/// be made as of today.
pub fn save(attestation: &Attestation, folder: &Path) -> Result<String> {
    write_files(attestation, folder)
        .with_context(|| format!("cannot save the evidence in {}", folder.display()))?;
    let now = chrono::DateTime::<chrono::Utc>::from(SystemTime::now())
        .to_rfc3339_opts(chrono::SecondsFormat::Secs, true);
    fs::write(folder.join("verified-at.txt"), format!("{now}\n"))?;
    Ok(now)
}

fn write_files(attestation: &Attestation, folder: &Path) -> Result<()> {
    fs::create_dir_all(folder)?;
    ensure!(fs::read_dir(folder)?.next().is_none(), "it is not empty");
    for (name, contents) in save_evidence(attestation) {
        let path = folder.join(name);
        fs::create_dir_all(path.parent().unwrap_or(folder))?;
        fs::write(path, contents)?;
    }
    Ok(())
}

#[derive(clap::Args)]
pub struct Check {
    /// A folder from `verify --save-evidence`, or one laid out alike
    #[arg(value_name = "DIR")]
    pub folder: PathBuf,
    /// Judge as of this time, such as 2026-01-31T12:00:00Z [default: now]
    #[arg(long, value_name = "RFC3339", value_parser = rfc3339)]
    pub at: Option<SystemTime>,
    /// Without one, only genuineness and the strict defaults are judged
    #[arg(long, value_name = "FILE")]
    pub policy: Option<PathBuf>,
    /// Print the verdict as JSON
    #[arg(long)]
    pub json: bool,
}

pub fn rfc3339(text: &str) -> Result<SystemTime, &'static str> {
    let time = chrono::DateTime::parse_from_rfc3339(text.trim());
    time.map(Into::into).or(Err("expected a time with its zone, such as 2026-01-31T12:00:00Z"))
}

pub fn date_or_time(text: &str) -> Result<SystemTime, &'static str> {
    rfc3339(text)
        .or_else(|_| rfc3339(&format!("{}T00:00:00Z", text.trim())))
        .or(Err("expected a date, such as 2026-01-31, or a time with its zone, such as 2026-01-31T12:00:00Z"))
}

impl Check {
    pub fn run(self) -> Result<Passed> {
        show(self.appraise(), self.json, Appraisal::to_json, Appraisal::accepted)
    }

    pub fn appraise(&self) -> Result<Appraisal> {
        let (policy, mut files) = (load_policy(self.policy.as_deref())?, Files::new());
        read_folder(&self.folder, "", &mut files)?;
        Ok(check_evidence(&files, policy.as_ref(), self.at.unwrap_or_else(SystemTime::now)))
    }
}

pub fn read_folder(folder: &Path, prefix: &str, found: &mut Files) -> Result<()> {
    for entry in
        fs::read_dir(folder).with_context(|| format!("cannot read {}", folder.display()))?
    {
        let path = entry?.path();
        let name = format!("{prefix}{}", path.file_name().unwrap_or_default().to_string_lossy());
        if path.is_dir() && prefix.matches('/').count() < MAX_DEPTH {
            read_folder(&path, &format!("{name}/"), found)?;
        } else if path.is_file() {
            ensure!(
                found.len() < MAX_FILES,
                "{} holds more than {MAX_FILES} files",
                folder.display()
            );
            found.insert(name, files::read_up_to(&path, MAX_EVIDENCE_FILE_BYTES)?);
        }
    }
    Ok(())
}

/// With `--json` there is a verdict on standard output even if nothing could be judged.
pub fn show<V: Display>(
    outcome: Result<V>,
    json: bool,
    to_json: fn(&V) -> Value,
    accepted: fn(&V) -> bool,
) -> Result<Passed> {
    match (&outcome, json) {
        (Ok(verdict), true) => say!("{}", to_json(verdict)),
        (Ok(verdict), false) => say!("{}", verdict.to_string().trim_end()),
        (Err(error), true) => say!("{}", json!({"accepted": false, "reasons": [one_line(error)]})),
        (Err(_), false) => {}
    }
    Ok(accepted(&outcome?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_plain_date_is_its_start_in_utc() {
        assert_eq!(date_or_time(" 2026-12-01 "), Ok(rfc3339("2026-12-01T01:00:00+01:00").unwrap()));
        for text in ["", "2026-02-30", "01/12/2026", "2026-12-01T00:00:00"] {
            assert!(date_or_time(text).is_err(), "{text}");
        }
    }
}
