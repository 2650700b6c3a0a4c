//! Child processes, and their logs.

use crate::eventually;
use rustix::process::{Pid, Signal, kill_process};
use std::fs;
use std::process::{Child, Command, ExitStatus, Output, Stdio};
use tempfile::NamedTempFile;

/// The `tensortier` command (see `main.rs`), with an empty environment.
pub fn command() -> Command {
    let test = std::env::current_exe().unwrap();
    let mut command = Command::new(test.ancestors().nth(2).unwrap().join("test-process"));
    command.env_clear().stdin(Stdio::null());
    command
}

/// Why a command has not succeeded.
#[derive(Debug, thiserror::Error)]
pub enum CommandError {
    #[error("cannot start the command")]
    Spawn(#[from] std::io::Error),
    /// `output` is what the command has said about its failure.
    #[error("the command has failed with {status}: {output}")]
    Failed { status: ExitStatus, output: String },
}

impl CommandError {
    /// What the command has said about its failure. Panics if it could not even be started.
    pub fn output(&self) -> &str {
        match self {
            Self::Failed { output, .. } => output,
            Self::Spawn(error) => panic!("cannot start the command: {error}"),
        }
    }
}

/// The standard output of a command that has succeeded, or else an error with its standard error.
pub fn stdout_of(Output { status, stdout, stderr }: Output) -> Result<String, CommandError> {
    let text = |bytes| String::from_utf8(bytes).unwrap();
    if status.success() {
        Ok(text(stdout))
    } else {
        Err(CommandError::Failed { status, output: text(stderr) })
    }
}

/// A child that is killed when this is dropped. If the test fails, the end of its log is printed.
pub struct Process {
    child: Child,
    log: NamedTempFile,
}

impl Process {
    pub fn spawn(command: &mut Command) -> Self {
        let log = NamedTempFile::new().unwrap();
        let output = || log.as_file().try_clone().unwrap();
        let child = command.stdout(output()).stderr(output()).spawn();
        Self { child: child.unwrap_or_else(|error| panic!("{command:?}: {error}")), log }
    }

    /// Starts a child, and waits until it has logged "ready".
    pub async fn ready(command: &mut Command) -> Self {
        let mut process = Self::spawn(command);
        process.until_logged("ready").await;
        process
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap()).into()
    }

    pub async fn until_logged(&mut self, text: &str) {
        eventually(text, async || {
            let exited = self.child.try_wait().unwrap();
            let logged = self.log().contains(text);
            assert!(logged || exited.is_none(), "the process ended without logging {text:?}");
            logged
        })
        .await;
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// Sends SIGSTOP, and returns once every thread has stopped.
    pub async fn pause(&self) {
        self.signal(Signal::STOP);
        eventually("the process has stopped", async || {
            let threads = fs::read_dir(format!("/proc/{}/task", self.child.id())).unwrap();
            let status = |thread: fs::DirEntry| fs::read_to_string(thread.path().join("status"));
            threads.flatten().flat_map(status).all(|status| status.contains("State:\tT"))
        })
        .await;
    }

    pub fn resume(&self) {
        self.signal(Signal::CONT);
    }

    pub fn kill(&mut self) {
        self.child.kill().unwrap();
        self.child.wait().unwrap();
    }

    /// Sends SIGTERM, and waits until the child has ended.
    pub async fn terminate(&mut self) -> ExitStatus {
        self.signal(Signal::TERM);
        self.exit().await
    }

    /// Waits until the child has ended by itself.
    pub async fn exit(&mut self) -> ExitStatus {
        eventually("the process has ended", async || self.child.try_wait().unwrap().is_some())
            .await;
        self.child.wait().unwrap()
    }

    /// A figure of `/proc/PID/status`, such as `VmRSS`, in bytes.
    pub fn memory(&self, field: &str) -> usize {
        let status = fs::read_to_string(format!("/proc/{}/status", self.child.id())).unwrap();
        let line = status.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'));
        1024 * line.unwrap().trim_end_matches("kB").trim().parse::<usize>().unwrap()
    }

    pub fn descriptors(&self) -> usize {
        fs::read_dir(format!("/proc/{}/fd", self.child.id())).unwrap().count()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
        if std::thread::panicking() {
            let log = self.log();
            let start = log.rmatch_indices('\n').nth(20).map_or(0, |(at, _)| at);
            eprintln!("--- log of process {} ---\n{}", self.child.id(), &log[start..]);
        }
    }
}
