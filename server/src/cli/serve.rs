//! The `serve` subcommand, which runs a node until SIGTERM or SIGINT.

use super::{flags, panics};
use crate::config::{CheckOptions, Checked, Config, Document, Flag, Problem, Variables, variables};
use crate::server::Server;
use anyhow::{Context, Result};
use std::path::PathBuf;
use tokio::runtime::Runtime;
use tokio::signal::unix::{SignalKind, signal};

#[derive(clap::Args)]
#[command(
    after_help = "Flags override TENSORTIER_<SECTION>_<FIELD> variables, which override the file."
)]
pub struct Args {
    /// A configuration in TOML or JSON [env: TENSORTIER_CONFIG]
    #[arg(long, value_name = "FILE", value_parser = |text: &str| flags::file(text.into()))]
    config: Option<PathBuf>,
    /// Where clients connect, by TCP, TLS and QUIC [default: 127.0.0.1:7400]
    #[arg(long, value_name = "ADDR")]
    listen: Option<String>,
    /// Where the REST routes and the dashboard are served [default: 127.0.0.1:7401]
    #[arg(long, value_name = "ADDR")]
    admin: Option<String>,
    /// The size of the DRAM tier [default: 1GiB]
    #[arg(long, value_name = "SIZE", allow_hyphen_values = true)]
    dram: Option<String>,
    /// A directory on tmpfs or hugetlbfs, in which the DRAM tier outlives the process
    #[arg(long, value_name = "DIR")]
    dram_path: Option<String>,
    /// Listen beyond loopback without a token [env: TENSORTIER_INSECURE]
    #[arg(long)]
    insecure: bool,
    /// Start although these disks are missing, and give up their values. A node that refuses to
    /// start prints the ids
    #[arg(long, value_name = "ID", value_delimiter = ',', value_parser = disk_id)]
    without_disk: Vec<u64>,
}

fn disk_id(text: &str) -> Result<u64> {
    u64::from_str_radix(text, 16).context(
        "expected the 16 hexadecimal digits that the node printed when it refused to start",
    )
}

impl Args {
    /// Returns the validated configuration and its warnings.
    fn config(&self) -> Result<(Config, Vec<Problem>)> {
        let flags = [
            ("--listen", "node.listen", &self.listen),
            ("--admin", "node.admin", &self.admin),
            ("--dram", "dram.capacity", &self.dram),
            ("--dram-path", "dram.path", &self.dram_path),
        ];
        let mut checked = check_config(self.config.clone(), &given(&flags), self.insecure)?;
        let warnings = std::mem::take(&mut checked.warnings);
        let mut config = checked.into_config()?;
        config.insecure = self.insecure;
        config.file.without_disks = self.without_disk.clone();
        // Saved changes are applied before the storage opens, so that the values on disk are
        // counted against a quota that was raised, and not against the old one.
        config
            .restore_changes(&crate::saved_changes::read_disks(&config.file.paths).newest.changes);
        Ok((config, warnings))
    }
}

/// The flags that have a value. Each comes with its name and its setting.
pub fn given<'a>(flags: &[(&'static str, &'static str, &'a Option<String>)]) -> Vec<Flag<'a>> {
    flags
        .iter()
        .filter_map(|&(name, setting, value)| Some(Flag { name, setting, value: value.as_ref()? }))
        .collect()
}

/// Reads the configuration of a node on this host, from the file, the variables and the flags.
pub fn check_config(file: Option<PathBuf>, flags: &[Flag<'_>], insecure: bool) -> Result<Checked> {
    let variables = Variables::of_this_process();
    let file = match file {
        Some(file) => Some(file),
        None => variables.read(variables::CONFIG, flags::file)?,
    };
    let document = file.as_deref().map(Document::read).transpose()?.unwrap_or_default();
    Ok(Config::check(&document, &variables, flags, CheckOptions { is_local: true, insecure }))
}

pub fn node_runtime() -> Result<Runtime> {
    Ok(tokio::runtime::Builder::new_multi_thread().thread_name("tt-node").enable_all().build()?)
}

pub fn run(args: Args) -> Result<()> {
    // Both calls must precede the first thread, and parsing the configuration already starts one.
    panics::abort_on_panic();
    tensortier_platform::heap::configure_for_node()?;
    let (config, warnings) = args.config()?;
    config.dram_path.clone().into_iter().for_each(panics::report_to);
    crate::logging::start(config.log_level, config.log_format);
    for warning in warnings {
        tracing::warn!("{warning}");
    }
    let runtime = node_runtime()?;
    let served = runtime.block_on(async {
        let mut terminate = signal(SignalKind::terminate())?;
        let mut interrupt = signal(SignalKind::interrupt())?;
        let mut stop = std::pin::pin!(async move {
            tokio::select! {
                _ = terminate.recv() => {}
                _ = interrupt.recv() => {}
            }
        });
        tokio::select! {
            server = Server::start(&config) => {
                panics::mark_storage_open();
                tensortier_platform::heap::finish_start();
                server?.serve(stop).await?;
            }
            () = &mut stop => {}
        }
        tracing::info!("stopped");
        Ok(())
    });
    runtime.shutdown_background();
    served
}
