//! A block on its way to the guest. One in a folder goes from the page cache, unread by this process.

use std::{
    fs::File,
    io,
    os::fd::{AsFd, BorrowedFd},
};

use anchorite_wire::{blocks::MAX_SEALED_BYTES, host::ToGuest, link::Outbox, socket::Packet};
use bytes::Bytes;
use object_store::{Error, GetResult, GetResultPayload};
use tokio::{
    sync::{Semaphore, SemaphorePermit},
    task,
};

/// Files that wait for the guest. Past these, a block waits in memory.
static OPEN_FILES: Semaphore = Semaphore::const_new(32);

pub enum Found {
    /// Empty for a block that is missing.
    Bytes(Bytes),
    File(OpenBlock, usize),
}

pub struct OpenBlock {
    file: File,
    _place: SemaphorePermit<'static>,
}

impl AsFd for OpenBlock {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

impl Default for Found {
    fn default() -> Self {
        Self::Bytes(Bytes::new())
    }
}

impl Found {
    /// Empty for what is too large to send.
    pub async fn of(object: GetResult) -> Result<Self, Error> {
        let bytes = object.meta.size as usize;
        match (object.payload, OPEN_FILES.try_acquire()) {
            _ if bytes > MAX_SEALED_BYTES => Ok(Self::default()),
            (GetResultPayload::File(file, _), Ok(_place)) => {
                let file = task::spawn_blocking(move || cache(&file, bytes).map(|()| file)).await?;
                let file =
                    file.map_err(|cause| Error::Generic { store: "folder", source: cause.into() })?;
                Ok(Self::File(OpenBlock { file, _place }, bytes))
            }
            (payload, _) => GetResult { payload, ..object }.bytes().await.map(Self::Bytes),
        }
    }

    pub fn bytes(&self) -> usize {
        match self {
            Self::Bytes(sealed) => sealed.len(),
            Self::File(_, bytes) => *bytes,
        }
    }

    pub async fn send(self, message: ToGuest, guest: &Outbox<ToGuest>) -> io::Result<()> {
        match self {
            Self::Bytes(sealed) => guest.send(Packet::with_payload(message, sealed)).await,
            Self::File(file, bytes) => guest.send_file(message, file, bytes).await,
        }
    }
}

/// Waits for the disk here, so that the channel, which all tenants share, does not.
fn cache(file: &File, bytes: usize) -> io::Result<()> {
    let nowhere = File::options().write(true).open("/dev/null")?;
    Ok(rustix::fs::sendfile(nowhere, file, Some(&mut 0), bytes).map(drop)?)
}
