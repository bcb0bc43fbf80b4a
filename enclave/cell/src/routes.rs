//! Every route of a cell, and what opens it. No body is read before that check, but for the nonce.

use std::rc::Rc;

use anchorite_api::Route;
use anchorite_protocol::{ATTEST_PATH, Hex, KEY_PATH, Purpose};
use hyper::Method;

use crate::{
    attest, auth,
    connection::Connection,
    generate,
    http::{self, Failure, Request, Response},
    lease,
};

pub async fn answer(connection: Rc<Connection>, exporter: Hex<32>, request: Request) -> Response {
    let shape = connection.cell.shape();
    let mut response = dispatch(&connection, exporter, request)
        .await
        .inspect_err(|failure| connection.cell.tally.refuse(failure))
        .unwrap_or_else(|failure| failure.into_response(shape));
    connection.close_if_unwipeable(&mut response);
    shape.head(&mut response);
    response
}

async fn dispatch(
    connection: &Rc<Connection>,
    exporter: Hex<32>,
    request: Request,
) -> Result<Response, Failure> {
    let cell = &connection.cell;
    if cell.connections.is_draining() {
        return Err(Failure::draining());
    }
    let (method, path) = (request.method().clone(), request.uri().path().to_owned());
    if path == ATTEST_PATH {
        allow(&method, Method::POST)?;
        let signed = auth::proof(cell, request.headers(), Purpose::Attest, &exporter);
        let _running = signed.then(|| connection.begin_request()).transpose()?;
        if signed {
            cell.text.warm_up();
        }
        return attest::answer(cell, request, exporter, signed).await;
    }

    connection.may_hold_plaintext();
    if path == KEY_PATH {
        if !auth::proof(cell, request.headers(), Purpose::Key, &exporter) {
            let message = "the key routes need the tenant's identity, signed over this connection";
            return Err(Failure::new(401, "invalid_proof", message));
        }
        let _running = connection.begin_request()?;
        return lease::answer(cell, request).await;
    }

    let grant = auth::token(cell, request.headers())?;
    let running = connection.begin_request()?;
    connection.has_served();
    let name = &cell.start.model_name;
    let json = |reply: serde_json::Value| http::json(cell.shape().body(reply.to_string(), None));
    let route = match path.trim_end_matches('/') {
        "/v1/chat/completions" => Route::Chat,
        "/v1/completions" => Route::Completions,
        "/v1/models" => {
            allow(&method, Method::GET)?;
            return Ok(json(anchorite_api::models_json(name)));
        }
        other => {
            let unknown = || {
                Failure::new(404, "unknown_url", "there is no such route; see /v1/chat/completions")
            };
            let requested = other.strip_prefix("/v1/models/").ok_or_else(unknown)?;
            allow(&method, Method::GET)?;
            // SDKs escape the slash in a Hugging Face id.
            let requested = percent_encoding::percent_decode_str(requested).decode_utf8_lossy();
            return Ok(json(anchorite_api::model_json(name, &requested)?));
        }
    };
    allow(&method, Method::POST)?;
    generate::answer(cell, route, request, &grant.user, running).await
}

fn allow(method: &Method, only: Method) -> Result<(), Failure> {
    let refusal =
        || Failure::new(405, "method_not_allowed", format!("this route takes only {only}"));
    (*method == only).then_some(()).ok_or_else(refusal)
}
