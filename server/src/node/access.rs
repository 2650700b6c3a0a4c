//! Who is let in, on every port, and what each request needs.

use super::Credentials;
use crate::config::Config;
use std::time::{Duration, SystemTime};
use tensortier_common::access::{Action, EXPIRED, Rights};
use tensortier_common::wire::{Edit, Hello, Refusal, Request};
use tensortier_platform::owner::{Connection, SocketOwners};
use tensortier_transport::Token;

const ROOT: u32 = 0;

pub struct Access {
    pub token: Option<Token>,
    /// The users of this host who get in without a token. `None` if nobody is asked who they are.
    users: Option<Vec<u32>>,
    owners: SocketOwners,
}

/// How the user behind a connection can be told.
pub enum Origin {
    /// The kernel names the user of a Unix socket.
    User(u32),
    Network(Connection),
    /// It has shown a certificate from `security.client_ca_file`.
    Certified,
}

impl Access {
    pub fn new(config: &Config, credentials: &Credentials) -> Self {
        let token = credentials.token.clone();
        let own = [ROOT, rustix::process::geteuid().as_raw()];
        let users =
            (token.is_none() && !config.insecure).then(|| [&own[..], &config.users].concat());
        Self { token, users, owners: SocketOwners::open() }
    }

    /// Refuses other users, if the node has no token.
    pub async fn check_user(&self, origin: Origin) -> Result<(), Refusal> {
        let Some(users) = &self.users else { return Ok(()) };
        let user = match origin {
            Origin::Certified => return Ok(()),
            Origin::User(user) => Some(user),
            Origin::Network(connection) => self.owners.find(connection).await.map_err(|error| {
                Refusal::Busy(format!("it cannot tell which user has connected: {error}"))
            })?,
        };
        let who = match user {
            Some(user) if users.contains(&user) => return Ok(()),
            Some(user) => format!("user {user}"),
            None => "a connection from elsewhere".into(),
        };
        Err(Refusal::Denied(format!(
            "a node without a token admits only its own user, root and its security.users, and not \
             {who}; give the node a security.token_file, and use that token"
        )))
    }

    /// Checks that the rights allow the stream, and takes from `hello` what they do not allow.
    pub(super) fn restrict(&self, hello: &mut Hello, rights: &Rights) -> Result<(), Refusal> {
        let (Rights::Limited(grant), Some(token)) = (rights, &self.token) else { return Ok(()) };
        let namespace = &hello.namespace;
        check(rights, Action::Read { namespace })?;
        if hello.management {
            check(rights, Action::Operate("operate the cluster"))?;
        }
        hello.create &= check(rights, Action::Write { namespace }).is_ok();
        // Streams of one identity share a session, and the map shows the identities of the nodes.
        let terms = tensortier_common::wire::to_bytes(grant);
        let identity = token.sign("identity", &[&terms, &hello.client.to_le_bytes()]);
        hello.client = u128::from_le_bytes(*identity.first_chunk().expect("it is longer"));
        Ok(())
    }
}

pub(super) fn check(rights: &Rights, action: Action<'_>) -> Result<(), Refusal> {
    rights.check(action, SystemTime::now).map_err(Refusal::Denied)
}

/// Ends a stream when its token does, so that an idle client keeps no pins or place past that.
pub(super) async fn until_expired(rights: &Rights) -> Refusal {
    loop {
        match rights.time_left(SystemTime::now) {
            None => std::future::pending().await,
            Some(Duration::ZERO) => return Refusal::Denied(EXPIRED.into()),
            Some(left) => tokio::time::sleep(left).await,
        }
    }
}

/// What a request on a stream of this namespace asks to do.
pub(super) fn action_of<'a>(request: &Request<'_>, namespace: &'a str) -> Action<'a> {
    match request {
        Request::Put { .. }
        | Request::Edit { edit: Edit::Remove, .. }
        | Request::Clear { .. }
        | Request::Renew { .. }
        | Request::RenewNamespace { .. } => Action::Write { namespace },
        Request::Get { .. }
        | Request::Edit {
            edit: Edit::Pin { .. } | Edit::PinPrefix { .. } | Edit::Unpin | Edit::Retract { .. },
            ..
        }
        | Request::Exists { .. }
        | Request::Stat { .. }
        | Request::Scrub { .. }
        | Request::List { .. }
        | Request::NodeStats
        | Request::Copied { .. }
        | Request::Release { .. }
        | Request::Epoch(_)
        | Request::Map { .. }
        | Request::Rdma(_)
        | Request::Offer(_) => Action::Read { namespace },
        Request::Arena | Request::Process => Action::Operate("use shared memory"),
        Request::Operate(_) => Action::Operate("drain nodes or change the cluster"),
        Request::Peer { .. } | Request::Agent(_) => Action::Operate("speak as a peer"),
    }
}
