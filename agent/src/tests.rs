//! The limits that take thousands of peers or messages to reach.

use crate::remote::MAX_UNSENT_NOTIFICATIONS;
use crate::serve::MAX_STREAMS;
use crate::wire::Info;
use crate::{Agent, Error, MAX_REMOTES, Options};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use std::time::Duration;
use tensortier_transport::Transport;

async fn agent(name: &str) -> Agent {
    let transport = Transport::Tcp;
    let timeout = Duration::from_secs(60);
    Agent::new(name, Options { transport, timeout, ..Options::default() }).await.unwrap()
}

#[tokio::test]
async fn loaded_agents_and_connections_are_limited() {
    let limit = getrlimit(Resource::Nofile).maximum;
    if limit.is_some_and(|limit| limit < 2 * MAX_STREAMS as u64 + 1024) {
        return eprintln!("skipped: both ends of {MAX_STREAMS} connections need more open files");
    }
    setrlimit(Resource::Nofile, Rlimit { current: limit, maximum: limit }).unwrap();
    let target = agent("target").await;
    let other = agent("other").await;
    let alias = |number: usize| Info { name: number.to_string(), ..target.shared.info.clone() };
    let mut sources = Vec::new();
    for _ in 0..MAX_STREAMS / MAX_REMOTES {
        let source = agent("source").await;
        for number in 0..MAX_REMOTES {
            source.load(&alias(number).to_bytes()).await.unwrap();
        }
        sources.push(source);
    }
    let one_more = sources[0].load(&other.connection_info()).await;
    assert!(matches!(one_more, Err(Error::Invalid(why)) if why.contains("4096")));
    assert!(matches!(other.load(&target.connection_info()).await, Err(Error::Unreachable(_))));
    sources[0].notify("0", b"still served").unwrap().await.unwrap();
}

#[tokio::test]
async fn unsent_notifications_are_limited() {
    let source = agent("source").await;
    let target = agent("target").await;
    let name = source.load(&target.connection_info()).await.unwrap();
    let remote = source.remote(&name).unwrap();
    // As one that is attached to a slow transfer, it holds up all that follow.
    let first = remote.reserve_notification(&source.shared, Vec::new()).unwrap();
    let mut attempts = (0..=MAX_UNSENT_NOTIFICATIONS).map(|_| source.notify(&name, b"").err());
    let taken = attempts.by_ref().take(MAX_UNSENT_NOTIFICATIONS - 1).all(|error| error.is_none());
    let refusal = attempts.flatten().next();
    assert!(taken && matches!(refusal, Some(Error::Refused(why)) if why.contains("65536")));
    first.send().await.unwrap();
}
