//! The REST routes of the admin port.

use crate::cluster::Rejection;
use crate::node::{Node, Token};
use axum::extract::{Path, Request, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use std::sync::{Arc, OnceLock};
use std::time::Duration;
use tensortier_common::NodeStats;
use tensortier_common::cluster::ClusterReport;
use tensortier_common::wire::Operation;

pub struct Admin {
    /// Empty while the node allocates its memory and reads its files.
    pub node: OnceLock<Arc<Node>>,
    pub token: Option<Token>,
}

struct Problem(StatusCode, String);

fn problem(status: StatusCode, message: impl ToString) -> Problem {
    Problem(status, message.to_string())
}

const ETCD_TIMEOUT: Duration = Duration::from_secs(10);
const NOT_JOINED: &str = "the node is not in its cluster's map";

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
            .ok_or(problem(StatusCode::SERVICE_UNAVAILABLE, "the node is starting"))
    }

    pub fn router(self: Arc<Self>) -> Router {
        Router::new()
            .route("/v1/stats", get(stats))
            .route("/v1/cluster", get(cluster))
            .route("/v1/nodes/{id}/drain", post(drain))
            .route_layer(middleware::from_fn_with_state(self.clone(), require_token))
            .route("/healthz", get(async || "ok\n"))
            .route("/readyz", get(ready))
            .fallback(async || problem(StatusCode::NOT_FOUND, "no such route"))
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
        let problem = problem(
            StatusCode::UNAUTHORIZED,
            "send the node's token as `Authorization: Bearer TOKEN`",
        );
        return ([(header::WWW_AUTHENTICATE, "Bearer")], problem).into_response();
    }
    next.run(request).await
}

async fn ready(State(admin): State<Arc<Admin>>) -> Result<&'static str, Problem> {
    let serving = admin.node()?.cluster.as_ref().is_none_or(|cluster| cluster.is_member());
    serving.then_some("ok\n").ok_or(problem(StatusCode::SERVICE_UNAVAILABLE, NOT_JOINED))
}

async fn stats(State(admin): State<Arc<Admin>>) -> Result<Json<NodeStats>, Problem> {
    Ok(Json(admin.node()?.stats().await))
}

async fn cluster(State(admin): State<Arc<Admin>>) -> Result<Json<ClusterReport>, Problem> {
    admin
        .node()?
        .cluster_report()
        .await
        .map(Json)
        .ok_or(problem(StatusCode::SERVICE_UNAVAILABLE, NOT_JOINED))
}

async fn drain(
    State(admin): State<Arc<Admin>>,
    Path(id): Path<String>,
    headers: HeaderMap,
) -> Result<(StatusCode, Json<serde_json::Value>), Problem> {
    if headers.contains_key(header::ORIGIN) {
        return Err(problem(StatusCode::FORBIDDEN, "a web page may not change the cluster"));
    }
    let cluster = admin
        .node()?
        .cluster
        .as_ref()
        .ok_or(problem(StatusCode::CONFLICT, "this node is in no cluster"))?;
    match cluster.operate(&Operation::Drain(id), ETCD_TIMEOUT).await {
        Ok(slots) => Ok((StatusCode::ACCEPTED, Json(serde_json::json!({ "slots": slots })))),
        Err(why @ Rejection::UnknownNode(_)) => Err(problem(StatusCode::NOT_FOUND, why)),
        Err(why @ Rejection::Conflict(_)) => Err(problem(StatusCode::CONFLICT, why)),
        Err(why @ Rejection::NoAnswer) => Err(problem(StatusCode::SERVICE_UNAVAILABLE, why)),
    }
}
