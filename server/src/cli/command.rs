//! Parses the command line, runs the subcommand, and turns its result into an exit status.

use super::output::escape_lines;
use super::{
    bench, config, doctor, events, get, keys, namespace, operate, put, replay, serve, status,
    token, weights,
};
use crate::config::Variables;
use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};
use std::ffi::OsString;
use std::io::{self, Write};

/// A tensor store and KV-cache tier for LLM serving and RL training.
#[derive(Parser)]
#[command(name = "tensortier", bin_name = "tensortier", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a node
    Serve(serve::Args),
    /// Store a file under a key
    Put(put::Args),
    /// Write a key's value to a file or standard output
    Get(get::Args),
    /// Remove keys
    Rm(keys::RemoveArgs),
    /// List keys
    Ls(keys::ListArgs),
    /// List, store, fetch and remove the versions of models
    #[command(subcommand)]
    Weights(weights::Command),
    /// Show the nodes and their tiers
    Status(status::Args),
    /// List namespaces with their hit ratios, set their limits, or empty them
    #[command(subcommand)]
    Namespace(namespace::Command),
    /// Print what the nodes gain and lose of a cache, as it happens
    Events(events::Args),
    /// Move retained data off a node, before it is stopped
    Drain(operate::DrainArgs),
    /// Reverse a drain
    Undrain(operate::UndrainArgs),
    /// Reopen the slots that have lost every complete copy
    AcceptLoss(operate::AcceptLossArgs),
    /// Change the number of replicas, or recover from the loss of etcd
    #[command(subcommand)]
    Cluster(operate::ClusterCommand),
    /// Create tokens that are limited to namespaces
    #[command(subcommand)]
    Token(token::Command),
    /// Check a configuration, or print the default one
    #[command(subcommand)]
    Config(config::Command),
    /// Check this host for the features that a node can use, and say how to enable the missing ones
    Doctor(doctor::Args),
    /// Print a script that completes this command in a shell
    Completions { shell: clap_complete::Shell },
    /// Measure throughput and latency
    Bench(bench::Args),
    /// Measure the hit ratio on a trace of requests
    Replay(replay::Args),
}

/// Runs the command line `args`, whose first item is the program's name, and returns its exit
/// status.
pub fn main(args: impl IntoIterator<Item = OsString>) -> u8 {
    let cli = match Cli::try_parse_from(args) {
        Ok(cli) => cli,
        Err(error) => {
            // The message may quote an argument, which can hold any character.
            let message = escape_lines(&error.to_string());
            match error.use_stderr() {
                true => eprintln!("{message}"),
                false => _ = error.print(),
            }
            return error.exit_code() as u8;
        }
    };
    // `serve` and `config check` report unknown variables with the configuration's other problems.
    if !matches!(cli.command, Command::Serve(_) | Command::Config(_)) {
        for warning in Variables::of_this_process().unknown() {
            eprintln!("warning: {warning}");
        }
    }
    match run(cli.command) {
        Ok(()) => 0,
        // A reader that stops early, as in `tensortier ls | head`, is not an error.
        Err(error)
            if error
                .downcast_ref::<io::Error>()
                .is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe) =>
        {
            0
        }
        Err(error) => {
            for line in escape_lines(&describe(&error)).lines() {
                eprintln!("error: {line}");
            }
            1
        }
    }
}

/// The error and its causes. A client's error ends the list, since its message includes its cause.
fn describe(error: &anyhow::Error) -> String {
    let mut texts = Vec::new();
    for cause in error.chain() {
        texts.push(cause.to_string());
        if cause.is::<tensortier_client::Error>() {
            break;
        }
    }
    texts.join(": ")
}

fn run(command: Command) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    match command {
        Command::Serve(args) => serve::run(args),
        Command::Put(args) => runtime.block_on(put::run(args)),
        Command::Get(args) => runtime.block_on(get::run(args)),
        Command::Rm(args) => runtime.block_on(keys::remove(args)),
        Command::Ls(args) => runtime.block_on(keys::list(args)),
        Command::Weights(command) => runtime.block_on(weights::run(command)),
        Command::Status(args) => runtime.block_on(status::run(args)),
        Command::Namespace(command) => runtime.block_on(namespace::run(command)),
        Command::Events(args) => runtime.block_on(events::run(args)),
        Command::Drain(args) => runtime.block_on(operate::drain(args)),
        Command::Undrain(args) => runtime.block_on(operate::undrain(args)),
        Command::Cluster(command) => runtime.block_on(operate::cluster(command)),
        Command::AcceptLoss(args) => runtime.block_on(operate::accept_loss(args)),
        Command::Token(command) => token::run(command),
        Command::Config(command) => config::run(command),
        Command::Doctor(args) => doctor::run(args),
        Command::Completions { shell } => print_completions(shell),
        Command::Bench(args) => runtime.block_on(bench::run(args)),
        Command::Replay(args) => runtime.block_on(replay::run(args)),
    }?;
    Ok(io::stdout().flush()?)
}

fn print_completions(shell: clap_complete::Shell) -> Result<()> {
    // The generator panics if a write fails, so it writes to memory first.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "tensortier", &mut script);
    Ok(io::stdout().write_all(&script)?)
}
