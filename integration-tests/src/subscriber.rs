//! A consumer of a cache's events, which keeps each node's keys as a router would.

use crate::wait::eventually;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;
use tensortier_client::{Client, Event, EventCursor, EventKind, EventOptions, Events};

/// The keys of each node, by its id.
pub type KeysByNode = BTreeMap<String, BTreeSet<Vec<u8>>>;

pub struct Subscriber {
    events: Events,
    pub cursor: EventCursor,
    /// The nodes that are up and synced, or are being listed.
    pub keys: KeysByNode,
    /// The events since this was last emptied.
    pub seen: Vec<Event>,
}

impl Subscriber {
    pub async fn new(client: &Client, node: Option<&str>) -> Self {
        let mut options = EventOptions::default();
        options.node = node.map(Into::into);
        let events = client.events(options).await.unwrap();
        Self { events, cursor: EventCursor::default(), keys: KeysByNode::new(), seen: Vec::new() }
    }

    /// Subscribes to all nodes anew, from the cursor as text.
    pub async fn resume(&mut self, client: &Client) {
        let mut options = EventOptions::default();
        options.cursor = Some(self.cursor.to_string().parse().unwrap());
        self.events = client.events(options).await.unwrap();
    }

    /// Applies events until `holds`. Panics at an event that contradicts the earlier ones.
    pub async fn until(&mut self, what: &str, mut holds: impl AsyncFnMut(&Self) -> bool) {
        eventually(what, async || {
            let batch = self.events.next(Some(Duration::from_millis(20))).await.unwrap();
            self.cursor = batch.cursor;
            batch.events.into_iter().for_each(|event| self.apply(event));
            holds(self).await
        })
        .await;
    }

    /// Applies events until `node` has had one of this name or cause.
    pub async fn until_told(&mut self, node: &str, name: &str) {
        self.until(&format!("{node} has told {name}"), async |it| it.names(node).contains(&name))
            .await;
    }

    /// The names of the node's events in `seen`, or for a loss its cause, without repeats in a row.
    pub fn names(&self, node: &str) -> Vec<&'static str> {
        let kinds = self.seen.iter().filter(|event| *event.node == *node).map(|event| &event.kind);
        let mut names: Vec<_> = kinds.map(|it| it.cause_name().unwrap_or(it.name())).collect();
        names.dedup();
        names
    }

    fn apply(&mut self, event: Event) {
        let node = &*event.node;
        match &event.kind {
            EventKind::NodeUp => assert!(self.keys.insert(node.into(), [].into()).is_none()),
            EventKind::NodeDown | EventKind::NodeLeft => drop(self.keys.remove(node)),
            kind => {
                let keys = self.keys.get_mut(node).expect("the node is up");
                match kind {
                    EventKind::Stored { key } => assert!(keys.insert(key.clone())),
                    EventKind::Lost { key, .. } => assert!(keys.remove(key)),
                    _ if kind.forgets_keys() => keys.clear(),
                    _ => {}
                }
            }
        }
        self.seen.push(event);
    }
}
