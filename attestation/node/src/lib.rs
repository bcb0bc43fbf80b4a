//! `anchorite.node`. An error's message is a failure as JSON, which `index.js` gives its type.

use anchorite_bindings::Failure;
use napi::{Error, Result, bindgen_prelude::Buffer};
use napi_derive::napi;

fn raise(failure: Failure) -> Error {
    Error::from_reason(failure.to_json())
}

#[napi]
pub struct Session(anchorite_bindings::Session);

#[napi]
impl Session {
    #[napi(constructor)]
    pub fn new(settings: String) -> Result<Self> {
        anchorite_bindings::Session::open(&settings).map(Self).map_err(raise)
    }

    #[napi]
    pub async fn verify(&self, save_evidence: Option<String>) -> Result<String> {
        self.0.clone().verify(save_evidence.map(Into::into)).await.map_err(raise)
    }

    #[napi]
    pub fn exchange(&self) -> Exchange {
        Exchange(self.0.clone(), Default::default())
    }
}

#[napi]
pub struct Exchange(anchorite_bindings::Session, anchorite_bindings::Exchange);

#[napi]
impl Exchange {
    #[napi]
    pub async fn send(&self, head: String, body: Buffer) -> Result<String> {
        self.1.clone().send(self.0.clone(), head, body.to_vec()).await.map_err(raise)
    }

    #[napi]
    pub async fn read(&self) -> Result<Buffer> {
        self.1.clone().read().await.map(|bytes| bytes.to_vec().into()).map_err(raise)
    }

    #[napi]
    pub fn cancel(&self) {
        self.1.cancel();
    }
}

#[napi]
pub fn check_evidence(arguments: String) -> Result<String> {
    anchorite_bindings::check_evidence(&arguments).map_err(raise)
}

#[napi]
pub fn check_receipt(arguments: String) -> Result<String> {
    anchorite_bindings::check_receipt(&arguments).map_err(raise)
}
