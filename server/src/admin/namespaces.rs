//! Listing, clearing and deleting namespaces, and paging through their keys.

use super::failure::Failure;
use super::port::Origin;
use super::{PATIENCE, Shared, guard};
use crate::node::Node;
use axum::extract::{FromRequestParts, Path, Query};
use axum::http::StatusCode;
use axum::http::request::Parts;
use axum::{Extension, Json};
use base64::Engine;
use serde::{Deserialize, Serialize};
use tensortier_common::access::Action;
use tensortier_common::limits::{MAX_REQUEST_KEYS, check_range};
use tensortier_common::{KeyInfo, NamespaceInfo, Status, Tier, wire};
use tensortier_storage::Namespace;
use utoipa::{IntoParams, ToSchema};

const DEFAULT_PAGE_ITEMS: usize = 100;
/// A sparse listing gives the store's lock up between them, and ends its page after these.
const TURNS_PER_PAGE: usize = 64;

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Paging {
    /// The `next` of the page before.
    cursor: Option<String>,
    #[param(minimum = 1, maximum = 1024, default = 100)]
    limit: Option<usize>,
}

impl Paging {
    fn limit(&self) -> Result<usize, Failure> {
        let limit = self.limit.unwrap_or(DEFAULT_PAGE_ITEMS);
        let checked = check_range("it", limit, 1, MAX_REQUEST_KEYS);
        checked.map(|()| limit).map_err(|error| Failure::parameter("limit", error))
    }

    fn cursor(&self) -> Option<&str> {
        self.cursor.as_deref().filter(|cursor| !cursor.is_empty())
    }
}

/// A namespace's name, from the path or the query, which the request's token may use.
#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Named {
    /// With `-` in the path: for `.` and `..`, which HTTP clients take out of paths.
    #[param(value_type = Option<String>, required = false)]
    #[serde(default)]
    name: String,
}

impl<S: Send + Sync> FromRequestParts<S> for Named {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self, Failure> {
        let unreadable = |why: String| Failure::parameter("name", why);
        let query =
            Query::<Self>::try_from_uri(&parts.uri).map_err(|it| unreadable(it.body_text()))?;
        let path = Path::from_request_parts(parts, state).await;
        let Path(name): Path<String> = path.map_err(|it| unreadable(it.body_text()))?;
        let named = match query.0 {
            named if named.name.is_empty() || named.name == name => Self { name },
            named if name == "-" => named,
            _ => return Err(unreadable("the path names another namespace; put - there".into())),
        };
        let namespace = &named.name;
        let action = match parts.method.is_safe() {
            true => Action::Read { namespace },
            false => Action::Write { namespace },
        };
        guard::demand(parts, action).map(|()| named)
    }
}

impl Named {
    fn find(&self, node: &Node) -> Result<Namespace<'_>, Failure> {
        let name = &self.name;
        let unknown =
            || Failure::new(StatusCode::NOT_FOUND, format_args!("there is no namespace {name:?}"));
        Ok(Namespace { name, kind: node.namespace_kind(name).ok_or_else(unknown)? })
    }
}

#[derive(Serialize, ToSchema)]
pub struct Namespaces {
    namespaces: Vec<NamespaceInfo>,
    next: Option<String>,
}

/// The namespaces by name, with this node's share of each
#[utoipa::path(get, path = "/v1/namespaces", params(Paging), responses(
    (status = 200, description = "One page", body = Namespaces),
))]
pub async fn list(
    admin: Shared,
    Query(paging): Query<Paging>,
) -> Result<Json<Namespaces>, Failure> {
    let limit = paging.limit()?;
    let mut namespaces = admin.node()?.storage.namespaces();
    namespaces.retain(|namespace| Some(namespace.name.as_str()) > paging.cursor());
    namespaces.sort_unstable_by(|first, second| first.name.cmp(&second.name));
    let next = (namespaces.len() > limit).then(|| namespaces[limit - 1].name.clone());
    namespaces.truncate(limit);
    Ok(Json(Namespaces { namespaces, next }))
}

#[derive(Serialize, ToSchema)]
pub struct Cleared {
    name: String,
    deleted: bool,
}

async fn end_generation(
    admin: Shared,
    origin: Origin,
    named: Named,
    delete: bool,
) -> Result<Json<Cleared>, Failure> {
    let node = admin.node()?;
    match node.clear_now(named.find(node)?, delete, &admin.author(&origin)?, PATIENCE).await {
        Status::Ok => Ok(Json(Cleared { name: named.name, deleted: delete })),
        status => Err(Failure::new(
            StatusCode::SERVICE_UNAVAILABLE,
            format_args!("{status}: etcd or a tier did not confirm it; send it again"),
        )),
    }
}

/// Empty a namespace, on every node
#[utoipa::path(post, path = "/v1/namespaces/{name}/clear", params(("name" = String, Path, min_length = 1), Named), responses(
    (status = 200, description = "It is empty", body = Cleared),
    (status = 404, description = "There is no such namespace", body = Failure),
))]
pub async fn clear(
    admin: Shared,
    Extension(origin): Extension<Origin>,
    named: Named,
) -> Result<Json<Cleared>, Failure> {
    end_generation(admin, origin, named, false).await
}

/// Delete a namespace with its values, on every node
#[utoipa::path(delete, path = "/v1/namespaces/{name}", params(("name" = String, Path, min_length = 1), Named), responses(
    (status = 200, description = "It is gone", body = Cleared),
    (status = 404, description = "There is no such namespace", body = Failure),
))]
pub async fn delete(
    admin: Shared,
    Extension(origin): Extension<Origin>,
    named: Named,
) -> Result<Json<Cleared>, Failure> {
    end_generation(admin, origin, named, true).await
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Filter {
    /// Of up to 1,024 bytes.
    prefix: Option<String>,
}

#[derive(Serialize, ToSchema)]
pub struct Key {
    /// With U+FFFD for what is not UTF-8.
    key: String,
    /// Its exact bytes.
    key_base64: String,
    size: u64,
    tier: Tier,
    pins: u32,
    dtype: Option<String>,
    shape: Option<Vec<u64>>,
}

impl From<KeyInfo> for Key {
    fn from(KeyInfo { key, stat, pins, .. }: KeyInfo) -> Self {
        Self {
            key: String::from_utf8_lossy(&key).into(),
            key_base64: base64::engine::general_purpose::STANDARD.encode(&key),
            size: stat.size,
            tier: stat.tier,
            pins,
            dtype: stat.layout.dtype().map(Into::into),
            shape: stat.layout.shape(),
        }
    }
}

#[derive(Serialize, ToSchema)]
pub struct Keys {
    keys: Vec<Key>,
    /// A page may be empty and still have a successor.
    next: Option<String>,
}

/// The keys that this node holds, in no order
#[utoipa::path(get, path = "/v1/namespaces/{name}/keys", params(("name" = String, Path, min_length = 1), Named, Filter, Paging), responses(
    (status = 200, description = "One page", body = Keys),
    (status = 404, description = "There is no such namespace", body = Failure),
))]
pub async fn keys(
    admin: Shared,
    named: Named,
    Query(filter): Query<Filter>,
    Query(paging): Query<Paging>,
) -> Result<Json<Keys>, Failure> {
    let node = admin.node()?;
    let limit = paging.limit()?;
    let prefix = filter.prefix.unwrap_or_default();
    wire::check_prefix(prefix.as_bytes()).map_err(|error| Failure::parameter("prefix", error))?;
    let first = paging.cursor().map_or(Ok(0), str::parse);
    let first =
        first.map_err(|_| Failure::parameter("cursor", "give the `next` of the page before"))?;
    let mut keys = Vec::new();
    let mut next = Some(first);
    for _ in 0..TURNS_PER_PAGE {
        let Some(cursor) = next.filter(|_| keys.len() < limit) else { break };
        let list = |turn: &mut tensortier_storage::StoreGuard<'_>| {
            turn.list_up_to(prefix.as_bytes(), cursor, limit - keys.len())
        };
        let page = node.storage.with_turn(named.find(node)?, list).map_err(|_| {
            Failure::new(
                StatusCode::SERVICE_UNAVAILABLE,
                "the node is stopping, or the namespace was made anew",
            )
        })?;
        keys.extend(page.keys.into_iter().map(Key::from));
        next = page.next;
        tokio::task::yield_now().await;
    }
    Ok(Json(Keys { keys, next: next.map(|cursor| cursor.to_string()) }))
}
