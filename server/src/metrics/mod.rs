//! The node's Prometheus metrics.
//!
//! [`Requests`] records each request as it ends. Everything else is read from a [`State`] at the
//! time of a scrape, so an idle node does no work for metrics. No label contains text from a
//! client.

mod lookups;
mod requests;
mod scrape;
mod slow;
mod state;

pub use lookups::Lookups;
pub use requests::{Meter, Requests};
pub use state::State;

use scrape::Scrape;

/// Returns every metric, in Prometheus's text format.
pub fn text(requests: &Requests, state: &State) -> String {
    let scrape = Scrape::new();
    requests.report(&scrape);
    state.report(&scrape);
    scrape.encode()
}
