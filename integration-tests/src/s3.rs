//! A real S3 server, and direct access to its objects.

use crate::Process;
use crate::address::free_addresses;
use std::net::SocketAddr;
use std::process::Command;
use tempfile::TempDir;

pub const CREDENTIALS: [(&str, &str); 2] =
    [("AWS_ACCESS_KEY_ID", "test"), ("AWS_SECRET_ACCESS_KEY", "test-secret")];

/// A real S3 server with the bucket `test`.
pub struct S3 {
    pub address: SocketAddr,
    _process: Process,
    _dir: TempDir,
}

impl S3 {
    pub async fn start() -> Self {
        let address = free_addresses(10);
        let dir = tempfile::tempdir().unwrap();
        let mut command = Command::new("setpriv");
        command
            .args(["--pdeathsig=KILL", concat!(env!("CARGO_MANIFEST_DIR"), "/../tools/s3-server")]);
        command.args([address.ip().to_string(), address.port().to_string()]).arg(dir.path());
        let mut process = Process::spawn(command.env_remove("AWS_SESSION_TOKEN").envs(CREDENTIALS));
        process.until_logged("bucket ready").await;
        Self { address, _process: process, _dir: dir }
    }

    fn curl(&self, path: &str, args: &[&str]) -> Vec<u8> {
        let [(_, user), (_, secret)] = CREDENTIALS;
        let mut curl = Command::new("curl");
        curl.args(["--fail", "--noproxy", "*", "--aws-sigv4", "aws:amz:us-east-1:s3", "--user"]);
        curl.args([
            &format!("{user}:{secret}"),
            "--header",
            "x-amz-content-sha256: UNSIGNED-PAYLOAD",
        ]);
        let output =
            curl.args(args).arg(format!("http://{}/test{path}", self.address)).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        output.stdout
    }

    /// The names of the objects that hold values or tombstones.
    pub fn objects(&self) -> Vec<String> {
        let listing = String::from_utf8(self.curl("?list-type=2", &[])).unwrap();
        let names = listing.split("<Key>").skip(1).map(|rest| rest.split_once('<').unwrap().0);
        names.filter(|name| name.matches('/').count() == 3).map(Into::into).collect()
    }

    pub fn read(&self, name: &str) -> Vec<u8> {
        self.curl(&format!("/{name}"), &[])
    }

    pub fn write(&self, name: &str, bytes: &[u8]) {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, bytes).unwrap();
        self.curl(&format!("/{name}"), &["--upload-file", file.path().to_str().unwrap()]);
    }

    pub fn edit(&self, name: &str, change: impl FnOnce(&mut Vec<u8>)) {
        let mut bytes = self.read(name);
        change(&mut bytes);
        self.write(name, &bytes);
    }

    pub fn delete(&self, name: &str) {
        self.curl(&format!("/{name}"), &["--request", "DELETE"]);
    }
}
