//! HTTP to a cell, on one TLS connection.

use std::{
    sync::Arc,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use anchorite_protocol::{
    CREDENTIAL_HEADER, PASS_HEADER, PROOF_HEADER, Proof, Purpose, TenantId, TenantKeys,
};
use anchorite_verify::MAX_ATTESTATION_BYTES;
use bytes::Bytes;
use http_body_util::{
    BodyExt, Either, Full, LengthLimitError, Limited,
    channel::{Channel, Sender},
};
use hyper::{
    Method, Request, Response, StatusCode,
    body::{Frame, Incoming},
    client::conn::http1::{self, SendRequest},
    header,
    http::request,
};
use hyper_util::rt::TokioIo;
use tokio::{
    net::TcpStream,
    sync::Notify,
    time::{sleep, timeout},
};
use tokio_rustls::client::TlsStream;

use crate::{Error, padding::pad_head, tls::Peer};

/// Longer than a cell waits for the host to delete its blocks.
const ANSWER_WAIT: Duration = Duration::from_secs(100);
/// A cell asks for the body before the request queues, so only a dead one takes this long.
const CONTINUE_WAIT: Duration = Duration::from_secs(30);
/// Usage by user, with the most users and the longest names.
const MAX_LIST_BYTES: usize = 32 << 20;

type Body = Either<Full<Bytes>, Channel<Bytes>>;

pub fn unix_now() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs()
}

pub struct Wire {
    pub peer: Peer,
    pub tenant: TenantId,
    http: SendRequest<Body>,
    /// Ending a body that was never asked for would end the connection, and the refusal with it.
    unsent: Option<Sender<Bytes>>,
}

impl Wire {
    pub async fn new(
        tls: TlsStream<TcpStream>,
        peer: Peer,
        tenant: TenantId,
    ) -> Result<Self, Error> {
        let (http, driver) = http1::handshake(TokioIo::new(tls)).await?;
        tokio::spawn(driver);
        Ok(Self { peer, tenant, http, unsent: None })
    }

    /// Waits until the last reply has been read.
    pub async fn ready(&mut self) -> Result<(), Error> {
        Ok(self.http.ready().await?)
    }

    pub fn is_closed(&self) -> bool {
        self.http.is_closed()
    }

    /// A request that the root or a credential signs, and the whole of its answer.
    pub async fn signed(
        &mut self,
        keys: &TenantKeys,
        purpose: Purpose,
        method: Method,
        path: &str,
        body: Bytes,
    ) -> Result<Bytes, Error> {
        // A credential names its user, so only a verified cell is shown it.
        let (authority, limit) = match purpose {
            Purpose::Attest => {
                (keys.pass().map(|it| (PASS_HEADER, it.text())), MAX_ATTESTATION_BYTES)
            }
            Purpose::Key => {
                (keys.credential().map(|it| (CREDENTIAL_HEADER, it.text())), MAX_LIST_BYTES)
            }
        };
        let proof = Proof::sign(keys, purpose, &self.peer.exporter, unix_now());
        let head =
            Request::builder().method(method).uri(path).header(PROOF_HEADER, proof.to_string());
        let head = authority.into_iter().fold(head, |head, (name, text)| head.header(name, text));
        let exchange = async {
            let response = Error::unless_success(self.at_once(head, body).await?).await?;
            let body = Limited::new(response.into_body(), limit).collect().await;
            match body {
                Ok(body) => Ok(body.to_bytes()),
                Err(error) if error.is::<LengthLimitError>() => {
                    Err(Error::Malformed("within the size limit"))
                }
                Err(_) => Err(Error::Truncated),
            }
        };
        timeout(ANSWER_WAIT, exchange).await.unwrap_or(Err(Error::Timeout))
    }

    /// Holds the body back until the cell asks for it. Nothing can run without it, so every error
    /// but [`Error::Interrupted`] is known to have started nothing.
    pub async fn call(
        &mut self,
        head: request::Builder,
        body: Bytes,
    ) -> Result<Response<Incoming>, Error> {
        if body.is_empty() {
            return timeout(CONTINUE_WAIT, self.at_once(head, body))
                .await
                .unwrap_or(Err(Error::Timeout));
        }
        let head = head.header(header::EXPECT, "100-continue");
        let (mut sender, held) = Channel::new(1);
        let mut request = self.request(head, body.len(), Either::Right(held))?;
        let asked = Arc::new(Notify::new());
        let ask = asked.clone();
        hyper::ext::on_informational(&mut request, move |interim| {
            if interim.status() == StatusCode::CONTINUE {
                ask.notify_one();
            }
        });
        self.ready().await?;
        let mut response = Box::pin(self.http.send_request(request));
        tokio::select! {
            biased;
            early = &mut response => {
                self.unsent = Some(sender);
                return Ok(early?);
            }
            () = asked.notified() => drop(sender.try_send(Frame::data(body))),
            () = sleep(CONTINUE_WAIT) => return Err(Error::Timeout),
        }
        drop(sender);
        response.await.map_err(Error::Interrupted)
    }

    async fn at_once(
        &mut self,
        head: request::Builder,
        body: Bytes,
    ) -> Result<Response<Incoming>, Error> {
        let request = self.request(head, body.len(), Either::Left(Full::new(body)))?;
        self.ready().await?;
        Ok(self.http.send_request(request).await?)
    }

    fn request(
        &self,
        head: request::Builder,
        length: usize,
        body: Body,
    ) -> Result<Request<Body>, Error> {
        let head = head
            .header(header::HOST, self.tenant.server_name())
            .header(header::CONTENT_TYPE, "application/json")
            .header(header::CONTENT_LENGTH, length);
        let mut request = head.body(body).or(Err(Error::Path))?;
        pad_head(&mut request);
        Ok(request)
    }
}
