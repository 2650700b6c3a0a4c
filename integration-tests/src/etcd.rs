//! A real etcd, which a test can stop, back up and restore.

use crate::{Process, copy_dir, eventually, free_address};
use std::net::{SocketAddr, TcpStream};
use std::process::{Command, Output};
use tempfile::TempDir;

/// One member of a real etcd.
pub struct Etcd {
    pub address: SocketAddr,
    pub process: Process,
    /// The flags with which `etcdctl` reaches this member.
    pub access: Vec<String>,
    command: Command,
    dir: TempDir,
}

impl Etcd {
    pub async fn start() -> Self {
        let etcd = Self::spawn("http", &[]);
        etcd.until_healthy().await;
        etcd
    }

    pub async fn start_three() -> Vec<Self> {
        let peers = [(); 3].map(|()| free_address());
        let members: Vec<_> =
            (0..3).map(|own| Self::spawn_member("http", &peers, own, &[])).collect();
        futures_util::future::join_all(members.iter().map(Self::until_healthy)).await;
        members
    }

    pub fn spawn(scheme: &str, flags: &[String]) -> Self {
        Self::spawn_member(scheme, &[free_address()], 0, flags)
    }

    fn spawn_member(scheme: &str, members: &[SocketAddr], own: usize, flags: &[String]) -> Self {
        let version = Command::new("etcd").arg("--version").output().unwrap().stdout;
        assert!(
            !version.starts_with(b"etcd Version: 3.4"),
            "put the etcd of `make test-servers` on PATH"
        );
        let address = free_address();
        let dir = tempfile::tempdir().unwrap();
        let clients = format!("{scheme}://{address}");
        let peers = format!("http://{}", members[own]);
        let all: Vec<_> =
            members.iter().zip(0..).map(|(peer, at)| format!("m{at}=http://{peer}")).collect();
        let mut command = Command::new("setpriv");
        command.args([
            "--pdeathsig=KILL",
            "etcd",
            "--heartbeat-interval=20",
            "--election-timeout=200",
        ]);
        command.args(["--listen-client-urls", &clients, "--advertise-client-urls", &clients]);
        command.args(["--listen-peer-urls", &peers, "--initial-advertise-peer-urls", &peers]);
        command
            .args(["--name", &format!("m{own}"), "--initial-cluster", &all.join(","), "--data-dir"])
            .arg(dir.path().join("data"))
            .args(flags);
        let process = Process::spawn(&mut command);
        let access = vec![format!("--endpoints={clients}")];
        Self { address, process, access, command, dir }
    }

    pub fn try_ctl(&self, args: &[&str]) -> Output {
        Command::new("etcdctl").args(&self.access).args(args).output().unwrap()
    }

    pub fn ctl(&self, args: &[&str]) -> String {
        let output = self.try_ctl(args);
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stdout).unwrap()
    }

    pub async fn until_healthy(&self) {
        // etcdctl waits a second before it connects again, so it is run only once the port is open.
        eventually("etcd is healthy", async || {
            TcpStream::connect(self.address).is_ok() && self.try_ctl(&["get", "k"]).status.success()
        })
        .await;
    }

    pub fn is_leader(&self) -> bool {
        let status: serde_json::Value =
            serde_json::from_str(&self.ctl(&["endpoint", "status", "-w", "json"])).unwrap();
        status[0]["Status"]["leader"] == status[0]["Status"]["header"]["member_id"]
    }

    /// Stops the member, copies its data, and starts it again.
    pub async fn back_up(&mut self) {
        self.process.kill();
        copy_dir(&self.dir.path().join("data"), &self.dir.path().join("backup"));
        self.restart().await;
    }

    /// Restarts the member from its backup, or empty if it has none. That uses the backup up.
    pub async fn restore(&mut self) {
        self.process.kill();
        std::fs::remove_dir_all(self.dir.path().join("data")).unwrap();
        let _ = std::fs::rename(self.dir.path().join("backup"), self.dir.path().join("data"));
        self.restart().await;
    }

    pub async fn restart(&mut self) {
        self.process.kill();
        self.process = Process::spawn(&mut self.command);
        self.until_healthy().await;
    }
}
