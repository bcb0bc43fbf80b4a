//! Authenticates each request, and passes it on. Only the attestation route reads a body from a
//! client that has not authenticated.

use std::rc::Rc;

use anchorite_api::Endpoint;
use anchorite_protocol::{ATTEST_PATH, Hex, KEY_PATH, Purpose};
use hyper::Method;

use crate::{
    attest, auth,
    connection::Connection,
    failure::Failure,
    generate,
    http::{self, Request, Response},
    lease,
};

pub async fn answer(connection: Rc<Connection>, exporter: Hex<32>, request: Request) -> Response {
    let (padding, uri) = (connection.cell.padding(), request.uri().clone());
    let mut response = dispatch(&connection, exporter, request)
        .await
        .inspect_err(|failure| connection.cell.tally.refuse(failure))
        .unwrap_or_else(|failure| {
            http::refusal(
                &failure,
                padding.body(anchorite_api::error_body(uri.path(), &failure.error), None),
            )
        });
    connection.close_if_unwipeable(&mut response);
    padding.head(&mut response);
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
            cell.models.served[0].tokenizer.warm_up();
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
    match Endpoint::at(&path, &cell.models.catalog)? {
        Endpoint::Exchange(route) => {
            allow(&method, Method::POST)?;
            generate::answer(cell, route, request, &grant.user, running).await
        }
        Endpoint::Fixed(json) => {
            allow(&method, Method::GET)?;
            Ok(http::json(cell.padding().body(json?, None)))
        }
    }
}

fn allow(method: &Method, only: Method) -> Result<(), Failure> {
    let refusal =
        || Failure::new(405, "method_not_allowed", format!("this route takes only {only}"));
    (*method == only).then_some(()).ok_or_else(refusal)
}
