//! Where the proxy keeps receipts.

use std::{
    fs::DirBuilder,
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
};

use anchorite_client::receipt::{AnyRoute, Record, Transcript};
use anchorite_files::{self as files, Readers};
use anyhow::{Context, Result};
use serde_json::json;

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
        let write =
            |kind, text: &str| files::create(&name.with_extension(kind), text, Readers::Owner);
        if self.with_texts {
            write("request", str::from_utf8(request)?)?;
            write("reply", reply.text())?;
        }
        write("json", &format!("{:#}\n", json!(record)))
    }
}
