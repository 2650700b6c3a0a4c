//! The admin port: REST routes, and the description of them that is generated from the same list.

mod config;
mod dashboard;
mod failure;
mod guard;
mod live;
mod namespaces;
mod operate;
mod port;
mod status;
mod tokens;

pub use port::Port;

use crate::config::Config;
use crate::node::{Access, Credentials, Node};
use axum::extract::{DefaultBodyLimit, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::{Json, Router, middleware};
use failure::Failure;
use parking_lot::Mutex;
use std::sync::{Arc, OnceLock};
use std::time::Duration;
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityRequirement, SecurityScheme};
use utoipa::openapi::{InfoBuilder, OpenApi, OpenApiBuilder};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

/// How long a change may wait for etcd, the disks or the object store.
const PATIENCE: Duration = Duration::from_secs(10);

pub struct Admin {
    /// Empty while the node allocates its memory and reads its files.
    node: OnceLock<Arc<Node>>,
    credentials: Credentials,
    access: Arc<Access>,
    /// As it is in force.
    config: Mutex<Config>,
    /// Whoever changes `config` holds this lock.
    keeper: tokio::sync::Mutex<live::Keeper>,
}

type Shared = State<Arc<Admin>>;
type Routes = OpenApiRouter<Arc<Admin>>;

fn open_routes() -> Routes {
    Routes::new().routes(routes!(status::health)).routes(routes!(status::readiness))
}

fn guarded_routes() -> Routes {
    Routes::new()
        .routes(routes!(dashboard::dashboard))
        .routes(routes!(status::metrics))
        .routes(routes!(status::stats))
        .routes(routes!(status::cluster))
        .routes(routes!(operate::accept_loss))
        .routes(routes!(operate::set_replicas))
        .routes(routes!(operate::recover))
        .routes(routes!(operate::drain))
        .routes(routes!(operate::undrain))
        .routes(routes!(namespaces::list))
        .routes(routes!(namespaces::clear))
        .routes(routes!(namespaces::delete))
        .routes(routes!(namespaces::keys))
        .routes(routes!(config::show, config::patch))
        .routes(routes!(config::validate))
        .routes(routes!(tokens::create))
        .routes(routes!(description))
}

/// This description
#[utoipa::path(get, path = "/openapi.json", responses((status = 200, description = "OpenAPI", body = Object)))]
async fn description() -> Response {
    static DESCRIPTION: OnceLock<OpenApi> = OnceLock::new();
    Json(DESCRIPTION.get_or_init(describe)).into_response()
}

fn describe() -> OpenApi {
    let mut guarded = guarded_routes().into_openapi();
    for item in guarded.paths.paths.values_mut() {
        let operations = [&mut item.get, &mut item.post, &mut item.patch, &mut item.delete];
        for operation in operations.into_iter().flatten() {
            operation.security = Some(vec![SecurityRequirement::new("token", [""; 0])]);
            failure::describe_common(operation);
        }
    }
    let scheme = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
    guarded.components.get_or_insert_default().add_security_scheme("token", scheme);
    let info = InfoBuilder::new().title("tensortier").version(env!("CARGO_PKG_VERSION"));
    OpenApiBuilder::new()
        .info(info)
        .build()
        .merge_from(guarded)
        .merge_from(open_routes().into_openapi())
}

impl Admin {
    pub fn new(config: Config, credentials: Credentials, access: Arc<Access>) -> Arc<Self> {
        Arc::new(Self {
            node: OnceLock::new(),
            credentials,
            access,
            config: Mutex::new(config),
            keeper: Default::default(),
        })
    }

    pub fn attach(&self, node: Arc<Node>) {
        self.node.get_or_init(|| node);
    }

    fn node(&self) -> Result<&Node, Failure> {
        let starting = || Failure::new(StatusCode::SERVICE_UNAVAILABLE, "the node is starting");
        self.node.get().map(Arc::as_ref).ok_or_else(starting)
    }

    /// Who asks for a change, for the log.
    fn author(&self, origin: &port::Origin) -> Result<String, Failure> {
        Ok(format!("{} on the admin port of node {}", origin.0.peer, self.node()?.id))
    }

    fn router(self: &Arc<Self>) -> Router {
        // With the fallback inside the guard, a stranger does not even learn which routes exist.
        let guarded = Router::from(guarded_routes())
            .fallback(async || {
                Failure::new(StatusCode::NOT_FOUND, "no such route; see /openapi.json")
            })
            .layer(middleware::from_fn_with_state(self.clone(), guard::check));
        guarded
            .merge(Router::from(open_routes()))
            .layer(DefaultBodyLimit::max(crate::config::MAX_BYTES.0 as usize))
            .with_state(self.clone())
    }
}
