//! The node's Prometheus metrics.
//!
//! [`Requests`] records each request as it ends, and [`Lookups`] each lookup in a cache. Everything
//! else is read at the time of a scrape, so an idle node does no work for metrics. The only text from
//! clients in any label is the names of a bounded number of namespaces.

mod lookups;
mod namespaces;
mod requests;
mod scrape;
mod slow;
mod state;

pub use lookups::Lookups;
pub use namespaces::Namespaces;
pub use requests::{Meter, Requests};
pub use state::State;

use scrape::Scrape;

/// Returns every metric, in Prometheus's text format.
pub fn text(requests: &Requests, state: &State, namespaces: &Namespaces) -> String {
    let scrape = Scrape::new();
    requests.report(&scrape);
    state.report(&scrape);
    namespaces.report(&scrape);
    scrape.encode()
}
