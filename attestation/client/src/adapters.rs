//! Sends a call under the adapter that it names, and the adapter to a cell that lacks it.

use std::{collections::BTreeMap, sync::Arc};

use anchorite_protocol::{
    Hex, TenantKeys,
    adapter::{self, LIST_HEADER, Listed, MISSING_STATUS, USE_HEADER, Use},
};
use http_body_util::{BodyExt, Limited};
use hyper::{Method, Request, Response, body::Incoming};
use serde::Deserialize;
use serde_json::json;

use crate::{Adapter, Attested, Call, Caller, Error};

/// Their list must fit in a request's head.
const MAX_ADAPTERS: usize = 64;
const MAX_NAME_BYTES: usize = 128;
/// Another adapter may take its place between an upload and the call.
const MAX_UPLOADS: usize = 3;

#[derive(Clone, Default)]
pub struct Adapters(BTreeMap<String, Arc<Adapter>>);

/// One call, and who it is from.
pub struct Sending<'a> {
    pub keys: &'a TenantKeys,
    pub caller: &'a Caller,
    pub series: Option<Hex<16>>,
    pub call: &'a Call,
}

impl Adapters {
    pub fn add(&mut self, name: &str, adapter: Adapter) -> Result<(), &'static str> {
        let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"._-:/@".contains(&byte);
        if !(1..=MAX_NAME_BYTES).contains(&name.len()) || !name.bytes().all(is_plain) {
            return Err("an adapter's name has 1 to 128 letters, digits and any of . _ - : / @");
        } else if self.0.len() == MAX_ADAPTERS && !self.0.contains_key(name) {
            return Err("a client has at most 64 adapters");
        }
        self.0.insert(name.into(), adapter.into());
        Ok(())
    }

    pub fn get(&self, name: &str) -> Option<&Adapter> {
        self.0.get(name).map(|adapter| &**adapter)
    }

    fn named_by(&self, call: &Call) -> Option<(&String, &Arc<Adapter>)> {
        #[derive(Deserialize)]
        struct Named {
            model: String,
        }
        let body = Some(anchorite_text::without_bom(&call.body)).filter(|_| !self.0.is_empty())?;
        self.0.get_key_value(&serde_json::from_slice::<Named>(body).ok()?.model)
    }

    pub async fn send(
        &self,
        connection: &mut Attested,
        sending: &Sending<'_>,
    ) -> Result<Response<Incoming>, Error> {
        let &Sending { keys, caller, series, call } = sending;
        let is_offered = |adapter: &Adapter| adapter.is_for(caller.user(keys).as_deref());
        if let Some((name, adapter)) = self.named_by(call) {
            return match is_offered(adapter) {
                true => send_under(name, adapter, connection, sending).await,
                false => Err(Error::AdapterNotAllowed),
            };
        }
        let mut head = Request::builder().uri(&call.path);
        if call.method == Method::GET && !self.0.is_empty() {
            let listed = self.0.iter().filter(|(_, adapter)| is_offered(adapter)).filter_map(
                |(name, it)| {
                    Some(Listed {
                        name: name.clone(),
                        base: it.base(connection.boot()).ok()?,
                        digest: it.digest(),
                    })
                },
            );
            head = head.header(LIST_HEADER, json!(Vec::from_iter(listed)).to_string());
        }
        connection.send_with(keys, caller, series, call, head).await
    }
}

/// A call that finds its adapter missing has not started, so it is safe to send again.
pub async fn send_under(
    name: &str,
    adapter: &Adapter,
    connection: &mut Attested,
    &Sending { keys, caller, series, call }: &Sending<'_>,
) -> Result<Response<Incoming>, Error> {
    let choice =
        Use { name: name.into(), base: adapter.base(connection.boot())?, secret: adapter.secret };
    let choice = json!(choice).to_string();
    let head = |route: &str| {
        Request::builder().uri(adapter::path(&adapter.digest(), route)).header(USE_HEADER, &choice)
    };
    let (mut uploads, mut has_waited) = (0, false);
    loop {
        let response = connection.send_with(keys, caller, series, call, head(&call.path)).await?;
        if response.status() != MISSING_STATUS || uploads == MAX_UPLOADS {
            return Ok(response);
        }
        finish(response).await?;
        let is_being_sent = adapter.sending.try_lock().is_err();
        let _turn = adapter.sending.lock().await;
        // Another call has most likely just sent it to this same cell.
        if is_being_sent && !std::mem::replace(&mut has_waited, true) {
            continue;
        }
        let put = connection.authorized(keys, caller, head("").method(Method::PUT));
        let response = match connection.wire.call(put, adapter.archive.clone()).await {
            Err(Error::Interrupted(cause)) => Err(Error::Http(cause)),
            outcome => outcome,
        }?;
        if !response.status().is_success() {
            return Ok(response);
        }
        finish(response).await?;
        uploads += 1;
    }
}

/// Frees the connection for the next request.
async fn finish(response: Response<Incoming>) -> Result<(), Error> {
    Limited::new(response.into_body(), 64 << 10).collect().await.map(drop).or(Err(Error::Truncated))
}
