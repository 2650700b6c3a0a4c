//! Showing, validating and changing the configuration.

use super::Shared;
use super::failure::Failure;
use super::live::stopping;
use crate::config::{Config, Document, Problem, Problems, Purpose, Variables};
use axum::Json;
use axum::body::Bytes;
use axum::extract::Query;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use tensortier_common::text;
use tokio::sync::Semaphore;

type Sections = Json<Map<String, Value>>;

/// A megabyte of text takes long enough to delay the streams of a thread, and takes memory too.
async fn with_document<T: Send + 'static>(
    body: Bytes,
    work: impl FnOnce(Document) -> Result<T, Failure> + Send + 'static,
) -> Result<T, Failure> {
    static TURN: Semaphore = Semaphore::const_new(1);
    let turn = TURN.acquire().await;
    let parse = move || {
        let _turn = turn;
        let text = text::decode(&body).map_err(|error| Problems(vec![Problem::new(error)]))?;
        work(Document::toml_or_json(&text))
    };
    tokio::task::spawn_blocking(parse).await.map_err(stopping)?
}

/// The configuration in force
#[utoipa::path(get, path = "/v1/config", responses(
    (status = 200, description = "By section. Sizes are in bytes, and of secrets only the files are named.", body = Object),
))]
pub async fn show(admin: Shared) -> Sections {
    Json(admin.config.lock().to_json())
}

#[derive(Serialize, utoipa::ToSchema)]
pub struct Verdict {
    /// Always empty.
    errors: Vec<Problem>,
    /// What `serve` would log as it starts.
    warnings: Vec<Problem>,
}

#[derive(Deserialize, utoipa::IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub struct Terms {
    /// Judge it as `serve --insecure` would.
    #[serde(default)]
    insecure: bool,
}

/// Validate a whole configuration
///
/// It opens no file and looks up no name.
#[utoipa::path(post, path = "/v1/config/validate", params(Terms),
    request_body(content(
        (Object = "application/json", example = json!({"dram": {"capacity": "64GiB"}})),
        (String = "application/toml", example = "[dram]\ncapacity = \"64GiB\""),
    )),
    responses(
        (status = 200, description = "It is valid", body = Verdict),
        (status = 413, description = "It is over 1 MiB", body = Failure),
        (status = 422, description = "Every problem", body = Failure),
    ),
)]
pub async fn validate(terms: Query<Terms>, body: Bytes) -> Result<Json<Verdict>, Failure> {
    let purpose = Purpose { is_local: false, insecure: terms.insecure };
    with_document(body, move |document| {
        let mut checked = Config::check(&document, &Variables::default(), &[], purpose);
        let warnings = std::mem::take(&mut checked.warnings);
        checked.accept()?;
        Ok(Json(Verdict { errors: Vec::new(), warnings }))
    })
    .await
}

/// Change this node's log level, eviction policy or quotas
///
/// What is not named stays. A quota of null or "none" is removed. The change is kept across a
/// restart, on the node's disks and in etcd, until the node is configured with another value.
#[utoipa::path(patch, path = "/v1/config",
    request_body(content(
        (Object = "application/json", example = json!({"quotas": {"experiments": "10GiB"}})),
        (String = "application/toml", example = "log.level = \"info\""),
    )),
    responses(
        (status = 200, description = "The configuration now in force, with `warnings` if a restart would lose the change", body = Object),
        (status = 413, description = "It is over 1 MiB", body = Failure),
        (status = 422, description = "Nothing has changed: what is wrong, and what needs a restart", body = Failure),
    ),
)]
pub async fn patch(admin: Shared, body: Bytes) -> Result<Sections, Failure> {
    let document = with_document(body, Ok).await?;
    // As a task, a change is also completed and kept if its client hangs up.
    let changing = tokio::spawn(admin.0.change(document));
    let (config, warning) = changing.await.map_err(stopping)??;
    let mut answer = config.to_json();
    answer.extend(warning.map(|warning| ("warnings".into(), json!([warning]))));
    Ok(Json(answer))
}
