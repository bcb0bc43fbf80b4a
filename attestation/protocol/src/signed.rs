//! Statements that a tenant's root signs, written as `PAYLOAD.SIGNATURE`.

use std::{ops::Deref, sync::Arc};

use data_encoding::BASE64URL_NOPAD;
use serde::{Serialize, de::DeserializeOwned};

use crate::{PublicKey, framed, sha256};

/// A kind of statement. Its label holds the format's version.
pub trait Signable: Serialize + DeserializeOwned {
    const LABEL: &str;
    /// Of its text.
    const MAX_BYTES: usize;
}

/// A statement whose signature has been checked, and its text.
pub struct RootSigned<T>(Arc<(T, String)>);

impl<T: Signable> RootSigned<T> {
    /// The payload is parsed only once the root's signature holds.
    pub fn open(text: &str, root: &PublicKey) -> Option<Self> {
        let (payload, signature) = text.split_once('.').filter(|_| text.len() <= T::MAX_BYTES)?;
        let [payload, signature] =
            [payload, signature].map(|part| BASE64URL_NOPAD.decode(part.as_bytes()).ok());
        let signature = signature?;
        let payload = payload.filter(|payload| root.signed(&message::<T>(payload), &signature))?;
        Some(Self(Arc::new((serde_json::from_slice(&payload).ok()?, text.into()))))
    }

    pub fn text(&self) -> &str {
        &self.0.1
    }
}

/// Over a hash, since some hardware tokens sign only short messages.
pub(crate) fn message<T: Signable>(payload: &[u8]) -> Vec<u8> {
    framed(T::LABEL, &[&sha256(payload).0])
}

impl<T> Clone for RootSigned<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T> Deref for RootSigned<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0.0
    }
}
