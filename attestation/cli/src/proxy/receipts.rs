//! Where the proxy keeps receipts.

use std::{
    fs::{self, DirBuilder},
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
};

use anchorite_client::{
    StreamStage,
    receipt::{AnyRoute, Record, StartRecord, Transcript},
};
use anchorite_files::{self as files, Readers};
use anyhow::{Context, Result};
use serde_json::json;

#[derive(Clone)]
pub struct Folder {
    path: PathBuf,
    with_texts: bool,
}

impl Folder {
    /// Fails now, and not at the first answer, if nothing can be written there.
    pub fn open(path: &Path, with_texts: bool) -> Result<Self> {
        let made = DirBuilder::new().recursive(true).mode(0o700).create(path);
        made.and_then(|()| tempfile::tempfile_in(path))
            .with_context(|| format!("cannot keep receipts in {}", path.display()))?;
        Ok(Self { path: path.into(), with_texts })
    }

    /// The receipt comes last, so that whoever sees it finds its texts.
    pub fn keep(
        &self,
        record: &Record<AnyRoute>,
        request: &[u8],
        reply: &Transcript,
    ) -> Result<()> {
        let name = self.path.join(record.receipt.statement.reply_id());
        self.write_request(&name, request)?;
        if self.with_texts {
            write(&name, "reply", reply.text())?;
        }
        write(&name, "json", &format!("{:#}\n", json!(record)))?;
        // The receipt holds it too.
        let _ = fs::remove_file(name.with_extension("start"));
        Ok(())
    }

    /// A stream's start is written at once, so that it stays even if the proxy is killed.
    pub fn note(&self, record: &StartRecord, stage: StreamStage<'_>) -> Result<()> {
        let start = &record.start.statement;
        let name = self.path.join(start.route.reply_id(start.id));
        match stage {
            StreamStage::Began { request } => {
                self.write_request(&name, request)?;
                write(&name, "start", &format!("{:#}\n", json!(record)))
            }
            StreamStage::CutShort { reply } if self.with_texts => {
                write(&name, "partial", reply.text())
            }
            _ => Ok(()),
        }
    }

    fn write_request(&self, name: &Path, request: &[u8]) -> Result<()> {
        let is_due = self.with_texts && !name.with_extension("request").exists();
        if is_due { write(name, "request", str::from_utf8(request)?) } else { Ok(()) }
    }
}

fn write(name: &Path, kind: &str, text: &str) -> Result<()> {
    files::create(&name.with_extension(kind), text, Readers::Owner)
}
