//! Counts each reply, and tells the proxy's owner of those that went wrong.

use std::sync::{Arc, Once};

use http_body_util::BodyExt;

use super::reply::{CUT_SHORT, Refused, Reply};
use crate::{Client, metrics};

pub type Warner = dyn Fn(&'static str, &str) + Send + Sync;

pub struct Reporter {
    client: Arc<Client>,
    warn: Box<Warner>,
    unlisted_host: Once,
}

impl Reporter {
    pub fn new(client: Arc<Client>, warn: Box<Warner>) -> Arc<Self> {
        Arc::new(Self { client, warn, unlisted_host: Once::new() })
    }

    /// Reports how the reply begins, and later whether it is cut short. A cell's body is not read.
    pub fn follow(self: &Arc<Self>, mut reply: Reply) -> Reply {
        let status = reply.status();
        let refused = reply.extensions_mut().remove().or_else(|| {
            let code = match status.as_u16() {
                ..400 => return None,
                429 => "rate_limit_exceeded",
                500.. => "appliance_failed",
                _ => "request_rejected",
            };
            Some(Refused { code, message: format!("the appliance answered {status}") })
        });
        self.client.metrics.count(metrics::REQUESTS, refused.as_ref().map_or("ok", |it| it.code));
        if let Some(Refused { code, message }) = refused {
            (self.warn)(code, &format!("a request got {}: {message}", status.as_u16()));
        }
        let reporter = self.clone();
        reply.map(|body| {
            let body = body.map_err(move |error| {
                reporter.reply_broke("request_interrupted", CUT_SHORT);
                error
            });
            body.boxed()
        })
    }

    pub fn reply_broke(&self, code: &'static str, message: &str) {
        self.client.metrics.count(metrics::BROKEN_REPLIES, code);
        (self.warn)(code, message);
    }

    pub fn unlisted_host(&self) {
        let message = "an application calls the proxy by a name other than localhost; \
                       list it with --allow-host, so that all others are refused";
        self.unlisted_host.call_once(|| (self.warn)("host_unlisted", message));
    }
}
