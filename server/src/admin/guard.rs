//! Who may use the admin port: users, certificates, tokens, and other sites' pages.

use super::failure::Failure;
use super::port::Origin;
use super::{Admin, Shared};
use crate::node;
use axum::extract::Request;
use axum::http::request::Parts;
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderValue, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use base64::Engine;
use std::net::IpAddr;
use std::time::SystemTime;
use tensortier_common::access::{Action, Rights};

/// On each request of a connection whose client has shown a valid certificate.
#[derive(Clone, Copy)]
pub struct Certified;

fn text(headers: &HeaderMap, name: impl header::AsHeaderName) -> Option<&str> {
    headers.get(name).map(|value| value.to_str().unwrap_or_default())
}

/// As a bearer token, or for a browser's prompt, as the password of any user.
fn offered_token(headers: &HeaderMap) -> Option<String> {
    let (scheme, credentials) = text(headers, header::AUTHORIZATION)?.split_once(' ')?;
    match scheme.to_ascii_lowercase().as_str() {
        "bearer" => Some(credentials.into()),
        "basic" => {
            let pair = base64::engine::general_purpose::STANDARD.decode(credentials.trim()).ok()?;
            Some(String::from_utf8(pair).ok()?.split_once(':')?.1.into())
        }
        _ => None,
    }
}

/// A browser's own word comes first, since a proxy may have rewritten `Host`.
fn is_cross_origin(headers: &HeaderMap) -> bool {
    match (text(headers, "sec-fetch-site"), text(headers, header::ORIGIN)) {
        (Some(site), _) => !matches!(site, "same-origin" | "none"),
        (None, Some(origin)) => {
            let both = origin.split_once("://").zip(text(headers, header::HOST));
            !both.is_some_and(|((_, origin), host)| origin.eq_ignore_ascii_case(host))
        }
        (None, None) => false,
    }
}

/// Any site can point a name of its own at this node, and its pages then count as same-origin.
fn may_be_rebound(headers: &HeaderMap) -> bool {
    let is_fixed = |authority: Authority| {
        let host = authority.host().trim_matches(['[', ']']);
        host.eq_ignore_ascii_case("localhost") || host.parse::<IpAddr>().is_ok()
    };
    text(headers, header::HOST).is_some_and(|host| !host.parse().is_ok_and(is_fixed))
}

fn forbidden(why: impl std::fmt::Display) -> Failure {
    Failure::new(StatusCode::FORBIDDEN, why)
}

/// Refuses what the rights of the request's token do not allow.
pub fn demand(parts: &Parts, action: Action<'_>) -> Result<(), Failure> {
    let rights: &Rights = parts.extensions.get().expect("the guard has run");
    rights.check(action, SystemTime::now).map_err(forbidden)
}

impl Admin {
    /// Leaves the [`Rights`] of the request among its extensions.
    async fn authorize(&self, parts: &mut Parts) -> Result<(), Failure> {
        let headers = &parts.headers;
        let origin = match parts.extensions.get::<Certified>() {
            Some(Certified) => node::Origin::Certified,
            None if self.credentials.clients.is_some() => {
                return Err(forbidden(
                    "show a client certificate from the node's security.client_ca_file",
                ));
            }
            None => {
                node::Origin::Network(parts.extensions.get::<Origin>().expect("each has one").0)
            }
        };
        self.access.check_user(origin).await.map_err(forbidden)?;
        let changes = !parts.method.is_safe();
        if changes && is_cross_origin(headers) {
            return Err(forbidden("a page of another origin may not change anything"));
        }
        let rights = match &self.access.token {
            Some(token) => {
                offered_token(headers).and_then(|it| token.rights_of(&it)).ok_or_else(|| {
                    let remedy = "send the node's token as `Authorization: Bearer TOKEN`";
                    Failure::new(StatusCode::UNAUTHORIZED, remedy)
                })?
            }
            // Beyond loopback, programs such as Prometheus rightly come by name.
            None if may_be_rebound(headers)
                && (headers.contains_key(header::ORIGIN) || self.is_loopback()) =>
            {
                return Err(forbidden(
                    "use localhost or an IP address as the host, or set security.token_file",
                ));
            }
            None => Rights::All,
        };
        parts.extensions.insert(rights);
        // The routes of one namespace check the rights when they read its name.
        if parts.uri.path().starts_with("/v1/namespaces/") {
            return Ok(());
        }
        demand(parts, Action::Operate("use routes that concern the whole node"))
    }

    fn is_loopback(&self) -> bool {
        self.config.lock().admin.ip().to_canonical().is_loopback()
    }
}

pub async fn check(admin: Shared, request: Request, next: Next) -> Response {
    let (mut parts, body) = request.into_parts();
    let mut response = match admin.authorize(&mut parts).await {
        Ok(()) => return next.run(Request::from_parts(parts, body)).await,
        Err(failure) => failure.into_response(),
    };
    if response.status() == StatusCode::UNAUTHORIZED {
        for scheme in ["Bearer", "Basic realm=\"tensortier\""] {
            response
                .headers_mut()
                .append(header::WWW_AUTHENTICATE, HeaderValue::from_static(scheme));
        }
    }
    response
}
