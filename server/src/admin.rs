//! The REST routes of the admin port.

use crate::node::{Node, Token};
use axum::extract::{Request, State};
use axum::http::{StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};
use std::sync::{Arc, OnceLock};
use tensortier_common::NodeStats;

pub struct Admin {
    /// Empty while the node allocates its memory and reads its files.
    pub node: OnceLock<Arc<Node>>,
    pub token: Option<Token>,
}

struct Problem(StatusCode, &'static str);

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        (self.0, Json(serde_json::json!({ "errors": [{ "field": null, "message": self.1 }] })))
            .into_response()
    }
}

impl Admin {
    fn node(&self) -> Result<&Node, Problem> {
        self.node
            .get()
            .map(Arc::as_ref)
            .ok_or(Problem(StatusCode::SERVICE_UNAVAILABLE, "the node is starting"))
    }

    pub fn router(self: Arc<Self>) -> Router {
        Router::new()
            .route("/v1/stats", get(stats))
            .route_layer(middleware::from_fn_with_state(self.clone(), require_token))
            .route("/healthz", get(async || "ok\n"))
            .route("/readyz", get(ready))
            .fallback(async || Problem(StatusCode::NOT_FOUND, "no such route"))
            .with_state(self)
    }
}

async fn require_token(State(admin): State<Arc<Admin>>, request: Request, next: Next) -> Response {
    let credentials = request
        .headers()
        .get(header::AUTHORIZATION)
        .and_then(|value| value.to_str().ok()?.split_once(' '));
    let offered = credentials
        .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"))
        .map(|(_, token)| token);
    if admin.token.as_ref().is_some_and(|token| !token.matches(offered)) {
        let problem = Problem(
            StatusCode::UNAUTHORIZED,
            "send the node's token as `Authorization: Bearer TOKEN`",
        );
        return ([(header::WWW_AUTHENTICATE, "Bearer")], problem).into_response();
    }
    next.run(request).await
}

async fn ready(State(admin): State<Arc<Admin>>) -> Result<&'static str, Problem> {
    admin.node().map(|_| "ok\n")
}

async fn stats(State(admin): State<Arc<Admin>>) -> Result<Json<NodeStats>, Problem> {
    Ok(Json(admin.node()?.stats().await))
}
