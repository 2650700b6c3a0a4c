//! What a test needs to speak the protocol itself, without the client library.

use crate::node::Node;
use crate::units::MINUTE;
use tensortier_client::{NamespaceKind, Transport};
use tensortier_common::wire::Hello;
use tensortier_transport::ConnectOptions;

pub fn hello(kind: NamespaceKind) -> Hello {
    Hello {
        client: fastrand::u128(..),
        namespace: kind.to_string(),
        kind: Some(kind),
        create: true,
        timeout: MINUTE,
        chunk_bytes: 1024,
        cluster: None,
        node: None,
        session: None,
        management: false,
        capabilities: Default::default(),
        store_id: None,
    }
}

pub fn connect_options(node: &Node, transport: Transport) -> ConnectOptions {
    let fabric = (transport == Transport::Rdma).then(Default::default);
    ConnectOptions { fabric, ..ConnectOptions::new(node.address.into(), transport) }
}
