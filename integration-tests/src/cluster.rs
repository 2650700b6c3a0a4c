use crate::{Direction, Etcd, Node, Relay, command, eventually, free_address, options};
use std::net::TcpStream;
use std::time::Duration;
use tempfile::TempDir;
use tensortier_client::{Client, ClusterReport, NamespaceKind, NodeState, Options, Transport};

pub const LEASE: Duration = Duration::from_secs(2);
/// The settings of a node with a file tier.
pub const FILES: &str = "file.paths = 'a'\nfile.capacity = '64M'";
const POLL: Duration = Duration::from_millis(20);

/// Node processes on a real etcd. Each is reached by its peers, and reaches etcd, through a relay.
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
        .for_each(|way| link.allow(way, if open { usize::MAX } else { 0 }));
}

impl Cluster {
    /// `settings` are dotted lines of TOML, for every node. `{index}` stands for its index, and `{relay}`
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

    /// For the nodes that are added later.
    pub fn configure(&mut self, settings: &str) {
        self.settings = settings.into();
    }

    pub async fn add(&mut self) {
        self.spawn(tempfile::tempdir().unwrap()).await.until_logged("ready").await;
    }

    /// Its id is `n` and its index.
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

    pub fn link_to_peers(&self, node: usize, open: bool) {
        set_link(&self.peer_links[node], open);
    }

    pub async fn retained(&self) -> Client {
        self.connect(options(Transport::Tcp, NamespaceKind::Retained)).await
    }

    pub async fn until_state(&self, witness: usize, node: usize, state: NodeState) {
        let id = format!("n{node}");
        let is_so =
            |report: &ClusterReport| report.nodes.iter().any(|it| it.id == id && it.state == state);
        self.until(witness, &format!("{id} is {state}"), is_so).await;
    }

    /// Waits until `witness` has all keys available, and `up` nodes up.
    pub async fn until_available(&self, witness: usize, up: usize) {
        let is_so = |report: &ClusterReport| {
            report.unavailable_slots == 0
                && report.nodes.iter().filter(|it| it.state != NodeState::Down).count() == up
        };
        self.until(witness, "all keys are available", is_so).await;
    }

    pub fn link_to_etcd(&self, node: usize, open: bool) {
        set_link(&self.etcd_links[node], open);
    }

    /// Between all nodes. What a closed link holds back arrives when it opens.
    pub fn link_peers(&self, open: bool) {
        self.peer_links.iter().for_each(|link| set_link(link, open));
    }

    pub fn addresses(&self) -> Vec<String> {
        self.nodes.iter().map(|node| node.address.to_string()).collect()
    }

    pub async fn connect(&self, options: Options) -> Client {
        Client::connect(&self.addresses(), options).await.unwrap()
    }

    fn report(&self, witness: usize) -> Option<ClusterReport> {
        // The map may not show yet that a node has been killed.
        let node =
            Some(&self.nodes[witness]).filter(|node| TcpStream::connect(node.admin).is_ok())?;
        serde_json::from_str(&node.http_get("/v1/cluster", "").1).ok()
    }

    /// Waits until the map, as `witness` has it, is so.
    pub async fn until(&self, witness: usize, what: &str, holds: impl Fn(&ClusterReport) -> bool) {
        eventually(what, async || {
            tokio::time::sleep(POLL).await;
            self.report(witness).is_some_and(|report| holds(&report))
        })
        .await;
    }

    /// Waits until `up` nodes share the slots, none is moving, and each of those nodes knows it.
    pub async fn until_settled(&self, up: usize) {
        let sharing = |report: ClusterReport| {
            let serving = report.nodes.into_iter().filter(|node| node.state == NodeState::Up);
            let indices: Vec<usize> = serving.map(|node| node.id[1..].parse().unwrap()).collect();
            let rests = report.moving_slots + report.unavailable_slots == 0;
            (rests && indices.len() == up).then_some(indices)
        };
        eventually("the cluster has settled", async || {
            tokio::time::sleep(POLL).await;
            let seen_by = |witness| self.report(witness).and_then(sharing);
            let first = (0..self.nodes.len()).find_map(seen_by);
            first.is_some_and(|all| all.iter().all(|&one| seen_by(one).as_ref() == Some(&all)))
        })
        .await;
    }

    /// Runs the command against the first node that runs. Returns standard output, or else standard error.
    pub async fn run(&self, args: &[&str]) -> Result<String, String> {
        let mut command = command();
        command.args(args).args(["--address", &self.addresses().join(",")]);
        let output = tokio::task::spawn_blocking(move || command.output()).await.unwrap().unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        if output.status.success() { Ok(text(output.stdout)) } else { Err(text(output.stderr)) }
    }
}
