//! Serves the dashboard as one page, with its style and scripts inline. Its content security policy
//! lets it load nothing else, and send requests only to this node.

use axum::http::header;
use axum::response::{Html, IntoResponse};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use ring::digest::{SHA256, digest};
use std::sync::LazyLock;

const STYLE: &str = include_str!("dashboard/style.css");
/// The files are joined into one JavaScript module, so each can use what the earlier ones define.
const SCRIPT: &str = concat!(
    include_str!("dashboard/text.js"),
    include_str!("dashboard/api.js"),
    include_str!("dashboard/rates.js"),
    include_str!("dashboard/plot.js"),
    include_str!("dashboard/overview.js"),
    include_str!("dashboard/pager.js"),
    include_str!("dashboard/hits.js"),
    include_str!("dashboard/namespaces.js"),
    include_str!("dashboard/checker.js"),
    include_str!("dashboard/main.js"),
);

static PAGE: LazyLock<String> = LazyLock::new(|| {
    include_str!("dashboard/page.html")
        .replacen("</script>", &format!("{SCRIPT}</script>"), 1)
        .replacen("</style>", &format!("{STYLE}</style>"), 1)
});

/// The content security policy. It requires Trusted Types and allows no policy that creates them,
/// so the browser refuses to parse any string as HTML.
static POLICY: LazyLock<String> = LazyLock::new(|| {
    let hash = |text: &str| STANDARD.encode(digest(&SHA256, text.as_bytes()));
    let script = hash(SCRIPT);
    let style = hash(STYLE);
    format!(
        "default-src 'none'; script-src 'sha256-{script}'; style-src 'sha256-{style}'; \
         connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; \
         frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"
    )
});

/// The dashboard
#[utoipa::path(get, path = "/", responses((status = 200, description = "The HTML page", content_type = "text/html", body = String)))]
pub async fn dashboard() -> impl IntoResponse {
    ([(header::CONTENT_SECURITY_POLICY, POLICY.as_str())], Html(PAGE.as_str()))
}
