//! One node in a process of its own, and ways to restart, damage and query it.

use crate::{Process, command, content, eventually, free_address, options};
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::ops::{Deref, DerefMut};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use tempfile::TempDir;
use tensortier_client::{Client, NamespaceKind, NodeStats, Options, Transport};

/// A node in a process of its own. Relative paths in its configuration start from [`Node::dir`].
pub struct Node {
    process: Process,
    dir: TempDir,
    pub address: SocketAddr,
    pub admin: SocketAddr,
}

impl Node {
    pub async fn with_dram(bytes: usize) -> Self {
        Self::start(&format!("dram.capacity = {bytes}")).await
    }

    pub async fn start(config: &str) -> Self {
        Self::start_in(tempfile::tempdir().unwrap(), config).await
    }

    pub async fn start_in(dir: TempDir, config: &str) -> Self {
        let mut node = Self::spawn(dir, free_address(), config);
        node.until_logged("ready").await;
        node
    }

    /// Starts a node, and does not wait until it is ready.
    pub fn spawn(dir: TempDir, address: SocketAddr, config: &str) -> Self {
        std::fs::write(dir.path().join("node.toml"), config).unwrap();
        let admin = free_address();
        let process = Process::spawn(&mut serve(dir.path(), address, admin));
        Self { process, dir, address, admin }
    }

    /// Replaces the configuration for the next start.
    pub fn configure(&self, config: &str) {
        std::fs::write(self.path("node.toml"), config).unwrap();
    }

    /// Starts another node from this directory, asserts that it refuses to start, and returns its
    /// log.
    pub async fn refusal(&self) -> String {
        let mut process = Process::spawn(&mut serve(self.dir(), free_address(), free_address()));
        assert_eq!(process.exit().await.code(), Some(1));
        process.log()
    }

    /// Waits until no value has yet to be written to a lower tier.
    pub async fn until_written(&self) {
        self.until("all is written", |stats| {
            stats.tiers.values().all(|tier| tier.pending_objects == 0)
        })
        .await;
    }

    /// Kills the process unless it has ended, starts another, and waits until that is ready.
    pub async fn restart(&mut self) {
        self.respawn();
        self.until_logged("ready").await;
    }

    /// Like [`Node::restart`], but does not wait.
    pub fn respawn(&mut self) {
        self.respawn_with(|_| {});
    }

    /// Like [`Node::respawn`], with a changed command.
    pub fn respawn_with(&mut self, change: impl FnOnce(&mut Command)) {
        self.process.kill();
        let mut command = serve(self.dir(), self.address, self.admin);
        change(&mut command);
        self.process = Process::spawn(&mut command);
    }

    /// Restarts the node with the `--without-disk` flag that the log `refusal` suggests.
    pub async fn restart_without_disks(&mut self, refusal: &str) {
        let (_, rest) = refusal.split_once("--without-disk ").expect("it names the flag");
        let disks = rest.split_once('`').unwrap().0;
        self.respawn_with(|command| _ = command.args(["--without-disk", disks]));
        self.until_logged("ready").await;
    }

    /// Flips a bit of version 1 of the key's [`content`] in the data file of the path `a`. Returns
    /// false if the file does not have that value.
    pub fn flip_bit_in(&self, key: &str, len: usize) -> bool {
        let path = self.path("a/tensortier.data");
        let found =
            memchr::memmem::find(&std::fs::read(&path).unwrap(), &content(key, 1, len)[..32]);
        let file = std::fs::File::options().write(true).open(path).unwrap();
        // The first byte is the low byte of the version, which is 1.
        found.map(|at| file.write_all_at(&[0], at as u64).unwrap()).is_some()
    }

    /// Makes its Unix socket unreachable, as it is from another host.
    pub fn hide_socket(&self) {
        let files = std::fs::read_dir(self.dir()).unwrap().map(|entry| entry.unwrap().path());
        files
            .filter(|path| !path.is_file())
            .for_each(|socket| std::fs::remove_file(socket).unwrap());
    }

    pub fn dir(&self) -> &Path {
        self.dir.path()
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir().join(name)
    }

    pub async fn connect(&self, options: Options) -> Client {
        Client::connect(&[self.address.to_string()], options).await.unwrap()
    }

    pub async fn cache(&self, transport: Transport) -> Client {
        self.connect(options(transport, NamespaceKind::Cache)).await
    }

    pub async fn retained(&self, transport: Transport) -> Client {
        self.connect(options(transport, NamespaceKind::Retained)).await
    }

    /// The status and the body of a GET on the admin port. Each header ends in CRLF.
    pub fn http_get(&self, path: &str, headers: &str) -> (u16, String) {
        self.http("GET", path, headers)
    }

    pub fn http(&self, method: &str, path: &str, headers: &str) -> (u16, String) {
        self.exchange(&format!("{method} {path} HTTP/1.0\r\n{headers}\r\n"))
    }

    /// Sends a REST request, such as `GET /v1/config`, and returns the status and the JSON of the
    /// answer.
    pub fn rest(&self, request: &str, body: &str) -> (u16, serde_json::Value) {
        let head = format!("{request} HTTP/1.0\r\nContent-Length: {}\r\n\r\n", body.len());
        let (status, answer) = self.exchange(&(head + body));
        (status, serde_json::from_str(&answer).unwrap_or_else(|_| panic!("{status} {answer:?}")))
    }

    fn exchange(&self, request: &str) -> (u16, String) {
        let mut stream = TcpStream::connect(self.admin).unwrap();
        let mut response = String::new();
        stream.write_all(request.as_bytes()).unwrap();
        stream.read_to_string(&mut response).unwrap();
        (response[9..12].parse().unwrap(), response.split_once("\r\n\r\n").unwrap().1.into())
    }

    pub fn stats(&self) -> NodeStats {
        serde_json::from_str(&self.http_get("/v1/stats", "").1).unwrap()
    }

    /// Waits until the node's statistics satisfy `holds`.
    pub async fn until(&self, what: &str, holds: impl Fn(&NodeStats) -> bool) {
        eventually(what, async || holds(&self.stats())).await;
    }
}

/// The command that starts a node from `dir/node.toml`, with its socket and its state in `dir`.
pub fn serve(dir: &Path, address: SocketAddr, admin: SocketAddr) -> Command {
    let mut serve = command();
    serve.args(["serve", "--listen", &address.to_string(), "--admin", &admin.to_string()]);
    serve.arg("--config").arg(dir.join("node.toml")).env("TENSORTIER_NODE_SOCKET_DIR", dir);
    serve.env("XDG_STATE_HOME", dir.join("state"));
    // Each value ends in a newline, as it would if it came from a file of secrets.
    serve.envs(crate::s3::CREDENTIALS.map(|(name, value)| (name, format!("{value}\n"))));
    serve
}

impl Deref for Node {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}

impl DerefMut for Node {
    fn deref_mut(&mut self) -> &mut Process {
        &mut self.process
    }
}
