//! Replies that list users. Each is large, and stays in memory until its client has taken it.

use std::{cell::RefCell, collections::HashMap, sync::Arc};

use anchorite_protocol::{Hex, PADDED_LIST_BYTES};
use bytes::Bytes;
use serde::Serialize;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::{auth::Signer, http};

/// A signer who leaves this many unread waits, and holds up nobody else.
const MAX_UNREAD: usize = 2;

/// By credential. Only the root can add one.
#[derive(Default)]
pub struct ListReplies(RefCell<HashMap<Option<Hex<16>>, Arc<Semaphore>>>);

struct Unread {
    body: Vec<u8>,
    _permit: Option<OwnedSemaphorePermit>,
}

impl AsRef<[u8]> for Unread {
    fn as_ref(&self) -> &[u8] {
        &self.body
    }
}

impl ListReplies {
    /// Padded whatever the tenant's traffic shaping, since its size would show how many users there
    /// are. `message` is made only once there is room for it.
    pub async fn reply<T: Serialize>(
        &self,
        signer: &Signer,
        message: impl FnOnce() -> T,
    ) -> http::Response {
        let (id, new) = (signer.as_ref().map(|it| it.id()), || Semaphore::new(MAX_UNREAD).into());
        let permits = self.0.borrow_mut().entry(id).or_insert_with(new).clone();
        let _permit = permits.acquire_owned().await.ok();
        let mut body = serde_json::to_vec(&message()).expect("a list is plain data");
        body.resize(body.len().max(PADDED_LIST_BYTES).next_power_of_two(), b' ');
        http::json(Bytes::from_owner(Unread { body, _permit }))
    }
}
