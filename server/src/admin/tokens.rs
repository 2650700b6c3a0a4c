//! Creating limited tokens.

use super::Shared;
use super::failure::Failure;
use super::port::Origin;
use crate::config::Input;
use axum::extract::Query;
use axum::http::StatusCode;
use axum::{Extension, Json};
use serde::{Deserialize, Serialize};
use std::time::SystemTime;
use tensortier_common::access::{Grant, Role};

#[derive(Deserialize, utoipa::IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub struct Terms {
    /// The namespaces that it is good for. `*` stands for any run of characters.
    #[param(min_length = 1)]
    namespace: String,
    #[param(inline)]
    role: Role,
    /// How long it lasts, such as `12h`. By default it does not expire.
    ttl: Option<String>,
}

#[derive(Serialize, utoipa::ToSchema)]
pub struct Created {
    token: String,
}

/// Create a token that is limited to some namespaces
#[utoipa::path(post, path = "/v1/tokens", params(Terms), responses(
    (status = 200, description = "Every node of the cluster takes it", body = Created),
    (status = 409, description = "The node has no token to make it from", body = Failure),
))]
pub async fn create(
    admin: Shared,
    Extension(origin): Extension<Origin>,
    Query(Terms { namespace, role, ttl }): Query<Terms>,
) -> Result<Json<Created>, Failure> {
    let lifetime = ttl.as_deref().map(|text| Input::from(text).ttl()).transpose();
    let lifetime = lifetime.map_err(|error| Failure::parameter("ttl", error))?;
    let grant = Grant::new(vec![namespace.clone()], role, lifetime, SystemTime::now());
    let grant = grant.map_err(|error| Failure::new(StatusCode::BAD_REQUEST, error))?;
    let none = || Failure::new(StatusCode::CONFLICT, "the node has no security.token_file");
    let token = admin.access.token.as_ref().ok_or_else(none)?.limit(&grant);
    let token = token.expect("a node's own token is not limited");
    let by = admin.author(&origin)?;
    tracing::info!(namespace, %role, ttl, by, "a limited token is created");
    Ok(Json(Created { token }))
}
