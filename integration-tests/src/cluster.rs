//! A cluster of node processes on a real etcd, with links that a test can close.

use crate::{
    CommandError, Direction, Etcd, Node, Relay, command, eventually, free_address, options,
    stdout_of,
};
use std::net::TcpStream;
use std::time::Duration;
use tempfile::TempDir;
use tensortier_client::{Client, ClusterReport, NamespaceKind, NodeState, Options, Transport};

/// The membership lease of the nodes, unless their settings give another.
pub const LEASE: Duration = Duration::from_secs(2);
/// The settings of a node with a file tier.
pub const FILES: &str = "file.paths = 'a'\nfile.capacity = '64M'";
const POLL: Duration = Duration::from_millis(20);

/// Each node is reached by its peers through one relay, and reaches etcd through another. Clients
/// connect directly. Methods name a node by its index in `nodes`.
pub struct Cluster {
    pub nodes: Vec<Node>,
    pub etcd: Etcd,
    pub etcd_links: Vec<Relay>,
    pub peer_links: Vec<Relay>,
    settings: String,
}

fn set_link(link: &Relay, open: bool) {
    [Direction::ToNode, Direction::ToClient]
        .into_iter()
        .for_each(|direction| link.allow(direction, if open { usize::MAX } else { 0 }));
}

impl Cluster {
    /// Starts `size` nodes, and waits until they have settled. `settings` are lines of TOML with
    /// dotted keys, for every node. In them, `{index}` stands for the node's index, and `{relay}`
    /// for the address at which its peers reach it.
    pub async fn start(size: usize, settings: &str) -> Self {
        let mut cluster = Self::empty(settings).await;
        for _ in 0..size {
            cluster.add().await;
        }
        cluster.until_settled(size).await;
        cluster
    }

    pub async fn empty(settings: &str) -> Self {
        let etcd = Etcd::start().await;
        Self {
            nodes: Vec::new(),
            etcd,
            etcd_links: Vec::new(),
            peer_links: Vec::new(),
            settings: settings.into(),
        }
    }

    /// Replaces the settings for the nodes that are added later.
    pub fn configure(&mut self, settings: &str) {
        self.settings = settings.into();
    }

    /// Adds a node, and waits until it is ready.
    pub async fn add(&mut self) {
        self.spawn(tempfile::tempdir().unwrap()).await.until_logged("ready").await;
    }

    /// Adds a node in `dir`, and does not wait. Its id is `n` followed by its index.
    pub async fn spawn(&mut self, dir: TempDir) -> &mut Node {
        let address = free_address();
        let etcd = Relay::to(self.etcd.address).await;
        let peers = Relay::to(address).await;
        let own = format!(
            "node.id = 'n{}'\nnode.peer_address = '{}'\ncluster.etcd = 'http://{}'",
            self.nodes.len(),
            peers.address,
            etcd.address
        );
        let lease = if self.settings.contains("lease") {
            String::new()
        } else {
            format!("cluster.lease = {}", LEASE.as_secs())
        };
        let dram =
            if self.settings.contains("dram.capacity") { "" } else { "dram.capacity = '64M'" };
        let node = Node::spawn(
            dir,
            address,
            &[&own, &lease, dram, &self.settings]
                .join("\n")
                .replace("{index}", &self.nodes.len().to_string())
                .replace("{relay}", &peers.address.to_string()),
        );
        self.etcd_links.push(etcd);
        self.peer_links.push(peers);
        self.nodes.push_mut(node)
    }

    /// Starts these nodes again, all at once.
    pub async fn restart(&mut self, nodes: &[usize]) {
        nodes.iter().for_each(|&node| self.nodes[node].respawn());
        for &node in nodes {
            self.nodes[node].until_logged("ready").await;
        }
    }

    /// Cuts a node from its peers in both directions, but not from etcd or from clients.
    pub fn isolate(&self, node: usize, isolated: bool) {
        set_link(&self.peer_links[node], !isolated);
        let key = format!("/tensortier/default/live/n{node}");
        let registered = || self.etcd.try_ctl(&["get", &key, "--print-value-only"]).stdout;
        let incarnation =
            isolated.then(|| u128::from_le_bytes(*registered().first_chunk().unwrap()));
        self.peer_links.iter().for_each(|link| link.block_node(incarnation));
    }

    /// Opens or closes the link by which its peers reach one node.
    pub fn link_to_peers(&self, node: usize, open: bool) {
        set_link(&self.peer_links[node], open);
    }

    pub async fn retained(&self) -> Client {
        self.connect(options(Transport::Tcp, NamespaceKind::Retained)).await
    }

    /// A client of a cache whose home is this node.
    pub async fn engine(&self, node: usize) -> Client {
        self.nodes[node].cache(Transport::Auto).await
    }

    pub async fn until_state(&self, observer: usize, node: usize, state: NodeState) {
        let id = format!("n{node}");
        let holds =
            |report: &ClusterReport| report.nodes.iter().any(|it| it.id == id && it.state == state);
        self.until(observer, &format!("{id} is {state}"), holds).await;
    }

    /// Waits until `observer` reports that all slots are available, and that `up` nodes are not
    /// down.
    pub async fn until_available(&self, observer: usize, up: usize) {
        let holds = |report: &ClusterReport| {
            report.unavailable_slots == 0
                && report.nodes.iter().filter(|it| it.state != NodeState::Down).count() == up
        };
        self.until(observer, "all keys are available", holds).await;
    }

    pub fn link_to_etcd(&self, node: usize, open: bool) {
        set_link(&self.etcd_links[node], open);
    }

    /// Opens or closes the links between all nodes. What a closed link holds back arrives when it
    /// opens.
    pub fn link_peers(&self, open: bool) {
        self.peer_links.iter().for_each(|link| set_link(link, open));
    }

    pub fn addresses(&self) -> Vec<String> {
        self.nodes.iter().map(|node| node.address.to_string()).collect()
    }

    pub async fn connect(&self, options: Options) -> Client {
        Client::connect(&self.addresses(), options).await.unwrap()
    }

    /// The cluster as one node sees it, or `None` if that node does not answer.
    fn report(&self, observer: usize) -> Option<ClusterReport> {
        // The map may not show yet that a node has been killed.
        let node =
            Some(&self.nodes[observer]).filter(|node| TcpStream::connect(node.admin).is_ok())?;
        serde_json::from_str(&node.http_get("/v1/cluster", "").1).ok()
    }

    /// Waits until the cluster, as the node `observer` sees it, satisfies `holds`.
    pub async fn until(&self, observer: usize, what: &str, holds: impl Fn(&ClusterReport) -> bool) {
        eventually(what, async || {
            tokio::time::sleep(POLL).await;
            self.report(observer).is_some_and(|report| holds(&report))
        })
        .await;
    }

    /// Waits until `up` nodes share the slots, none is moving, and each of those nodes knows it.
    pub async fn until_settled(&self, up: usize) {
        let up_if_stable = |report: ClusterReport| {
            let serving = report.nodes.into_iter().filter(|node| node.state == NodeState::Up);
            let indices: Vec<usize> = serving.map(|node| node.id[1..].parse().unwrap()).collect();
            let is_stable = report.moving_slots + report.unavailable_slots == 0;
            (is_stable && indices.len() == up).then_some(indices)
        };
        eventually("the cluster has settled", async || {
            tokio::time::sleep(POLL).await;
            let seen_by = |observer| self.report(observer).and_then(up_if_stable);
            let first = (0..self.nodes.len()).find_map(seen_by);
            first.is_some_and(|all| all.iter().all(|&one| seen_by(one).as_ref() == Some(&all)))
        })
        .await;
    }

    /// Runs the `tensortier` command against the first node that is running, and returns its
    /// standard output.
    pub async fn run(&self, args: &[&str]) -> Result<String, CommandError> {
        let mut command = command();
        command.args(args).args(["--address", &self.addresses().join(",")]);
        let output = tokio::task::spawn_blocking(move || command.output()).await.unwrap().unwrap();
        stdout_of(output)
    }
}
