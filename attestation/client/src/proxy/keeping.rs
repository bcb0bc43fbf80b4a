//! Keeps the receipt of each reply before the application sees that reply's end.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::SystemTime,
};

use bytes::Bytes;
use http_body_util::{BodyExt, Full, Limited};
use hyper::{
    Response, StatusCode,
    body::{Body, Frame, Incoming},
    header::{CONTENT_TYPE, HeaderValue},
};
use tokio::{sync::mpsc, task};

use super::{
    reply::{CUT_SHORT, ErrorShape, Failure, Reply, boxed, refusal},
    report::Reporter,
};
use crate::{
    VerifiedBoot,
    receipt::{
        self, AnyRoute, Flaw, MAX_REPLY_BYTES, Record, Start, StartRecord, Texts, Transcript,
    },
    sse::{DONE, Line, Lines, MESSAGE_STOP},
};

pub type Keeper =
    dyn Fn(&Record<AnyRoute>, &[u8], &Transcript) -> Result<(), Failure> + Send + Sync;

/// What has become of a stream whose receipt has not been kept.
#[non_exhaustive]
pub enum StreamStage<'a> {
    /// The application has seen none of it yet.
    Began {
        /// The request's body.
        request: &'a [u8],
    },
    /// It has ended without a receipt.
    CutShort {
        /// All that the application may have seen. No signature covers it.
        reply: &'a Transcript,
    },
}

pub type StreamKeeper = dyn Fn(&StartRecord, StreamStage<'_>) -> Result<(), Failure> + Send + Sync;

const CODE: &str = "receipt_failed";

/// One request whose reply is on its way.
pub struct Pending {
    pub keeper: Arc<Keeper>,
    /// With the cell's signed start, if receipts are numbered.
    pub numbered: Option<(Arc<StreamKeeper>, Start)>,
    pub boot: Arc<VerifiedBoot>,
    pub request: Bytes,
    pub errors: ErrorShape,
    pub reporter: Arc<Reporter>,
}

impl Pending {
    /// The work is a task's own, so that a reply which has its number gets its record even if the
    /// application leaves.
    pub async fn relay(self, response: Response<Incoming>) -> Reply {
        let relayed = tokio::spawn(async move {
            let is_stream = |kind: &HeaderValue| kind == "text/event-stream";
            if response.headers().get(CONTENT_TYPE).is_some_and(is_stream) {
                self.stream(response).await
            } else {
                self.whole(response).await
            }
        });
        relayed.await.unwrap_or_else(|error| Err(error.into())).unwrap_or_else(|failure| {
            let mut reply = refusal(StatusCode::INTERNAL_SERVER_ERROR, CODE, &withheld(&failure));
            // OpenAI's SDKs would otherwise pay for the same answer twice more.
            reply.headers_mut().insert("x-should-retry", HeaderValue::from_static("false"));
            reply
        })
    }

    async fn whole(self, response: Response<Incoming>) -> Result<Reply, Failure> {
        let (head, body) = response.into_parts();
        let Ok(whole) = Limited::new(body, 2 * MAX_REPLY_BYTES).collect().await else {
            self.note(None).await?;
            return Ok(refusal(StatusCode::BAD_GATEWAY, "request_interrupted", CUT_SHORT));
        };
        let whole = whole.to_bytes();
        self.keep(Arc::new(Transcript::of(&whole)?)).await?;
        Ok(Response::from_parts(head, boxed(Full::new(whole))))
    }

    async fn stream(self, response: Response<Incoming>) -> Result<Reply, Failure> {
        self.note(None).await?;
        let ((head, body), (application, pieces)) = (response.into_parts(), mpsc::channel(1));
        tokio::spawn(async move {
            let (mut transcript, mut progress) = (Arc::default(), Progress::Streaming);
            tokio::select! {
                () = application.closed() => {}
                _ = self.relay_stream(body, &application, &mut transcript, &mut progress) => {}
            }
            if !matches!(progress, Progress::Kept)
                && let Err(failure) = self.note(Some(transcript)).await
            {
                self.reporter.reply_broke(CODE, &withheld(&failure));
            }
        });
        Ok(Response::from_parts(head, boxed(Relayed(pieces))))
    }

    /// Records that the reply has begun, or with its text that it was cut short.
    async fn note(&self, cut: Option<Arc<Transcript>>) -> Result<(), Failure> {
        let Some((keeper, start)) = self.numbered.clone() else { return Ok(()) };
        let (boot, request) = (self.boot.clone(), self.request.clone());
        task::spawn_blocking(move || {
            let claims = boot.appraisal().all_claims().ok_or(Flaw::NoClaims)?;
            let flaws = receipt::start::flaws(&start, claims, Some(&request), SystemTime::now());
            flaws.first().map_or(Ok(()), |&flaw| Err(flaw))?;
            let stage = match &cut {
                Some(reply) => StreamStage::CutShort { reply },
                None => StreamStage::Began { request: &request },
            };
            keeper(&StartRecord::new(start, boot.attestation().clone()), stage)
        })
        .await?
    }

    /// Passes on whole lines, so that an error can always take the place of the stream's end.
    async fn relay_stream(
        &self,
        mut body: Incoming,
        application: &mpsc::Sender<Piece>,
        transcript: &mut Arc<Transcript>,
        progress: &mut Progress,
    ) -> Option<()> {
        let mut unread = Lines::default();
        loop {
            match body.frame().await? {
                Ok(frame) => frame.data_ref().into_iter().for_each(|piece| unread.push(piece)),
                Err(error) => return application.send(Err(error)).await.ok(),
            }
            let (mut lines, mut failure) = (Vec::new(), None);
            while let Some(line) = unread.next() {
                let parsed = Line::parse(line);
                if let Line::Name(b"response.completed" | b"response.incomplete") = parsed {
                    *progress = Progress::Holding(Vec::new());
                }
                let read = match (&*progress, parsed) {
                    (Progress::Kept, _) => Ok(()),
                    (_, Line::Data { data: DONE, .. } | Line::Name(MESSAGE_STOP)) => {
                        // The keeper runs on if the application leaves now.
                        let was = std::mem::replace(progress, Progress::Kept);
                        let kept = self.keep(transcript.clone()).await;
                        if kept.is_err() {
                            *progress = Progress::Streaming;
                        }
                        kept.map(|()| lines.extend(was.into_held()))
                    }
                    _ => Arc::make_mut(transcript).add_line(line).map_err(Into::into),
                };
                failure = read.err();
                match progress {
                    _ if failure.is_some() => break,
                    Progress::Holding(held) => held.extend(line),
                    Progress::Streaming | Progress::Kept => lines.extend(line),
                }
            }
            let overlong = (unread.unread_bytes() > MAX_REPLY_BYTES).then(|| Flaw::NotText.into());
            if let Some(failure) = failure.or(overlong) {
                let message = withheld(&failure);
                self.reporter.reply_broke(CODE, &message);
                lines.extend(self.errors.event(CODE, &message).bytes());
                return application.send(Ok(lines.into())).await.ok();
            }
            application.send(Ok(lines.into())).await.ok()?;
        }
    }

    async fn keep(&self, reply: Arc<Transcript>) -> Result<(), Failure> {
        let start = self.numbered.as_ref().map(|(_, start)| start.clone());
        let (keeper, boot, request) =
            (self.keeper.clone(), self.boot.clone(), self.request.clone());
        task::spawn_blocking(move || {
            let receipt = reply.receipt_any().ok_or(Flaw::Missing)??;
            let claims = boot.appraisal().all_claims().ok_or(Flaw::NoClaims)?;
            let texts = Texts { request: Some(&request), reply: Some(&reply) };
            let now = SystemTime::now();
            let mut flaws = receipt::flaws(&receipt, claims, texts, now);
            flaws.extend(
                start.iter().flat_map(|it| receipt::start_flaws(it, &receipt, claims, now)),
            );
            flaws.first().map_or(Ok(()), |&flaw| Err(flaw))?;
            let record = Record::new(receipt, boot.attestation().clone());
            keeper(&start.into_iter().fold(record, Record::with_start), &request, &reply)
        })
        .await?
    }
}

enum Progress {
    Streaming,
    /// An application takes a Response's last event for its end, so that waits for the receipt too.
    Holding(Vec<u8>),
    Kept,
}

impl Progress {
    fn into_held(self) -> Vec<u8> {
        if let Self::Holding(held) = self { held } else { Vec::new() }
    }
}

fn withheld(failure: &Failure) -> String {
    format!("the reply's receipt could not be kept: {failure}")
}

type Piece = Result<Bytes, hyper::Error>;

struct Relayed(mpsc::Receiver<Piece>);

impl Body for Relayed {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context,
    ) -> Poll<Option<Result<Frame<Bytes>, hyper::Error>>> {
        self.0.poll_recv(context).map(|piece| piece.map(|piece| piece.map(Frame::data)))
    }
}
