use crate::config::{Config, Flag};
use crate::server::Server;
use anyhow::{Result, bail};
use clap::builder::FalseyValueParser;
use std::io::IsTerminal;
use std::path::PathBuf;
use tokio::runtime::Runtime;
use tokio::signal::unix::{SignalKind, signal};

#[derive(clap::Args)]
#[command(
    after_help = "Flags override TENSORTIER_<SECTION>_<FIELD> variables, which override the file."
)]
pub struct Args {
    /// A TOML configuration
    #[arg(long, value_name = "FILE", env = "TENSORTIER_CONFIG")]
    config: Option<PathBuf>,
    /// Where clients connect, by TCP and QUIC [default: 127.0.0.1:7400]
    #[arg(long, value_name = "ADDR")]
    listen: Option<String>,
    /// Where the REST routes are served [default: 127.0.0.1:7401]
    #[arg(long, value_name = "ADDR")]
    admin: Option<String>,
    /// The size of the DRAM tier [default: 1GiB]
    #[arg(long, value_name = "SIZE", allow_hyphen_values = true)]
    dram: Option<String>,
    /// Listen beyond loopback without a token
    #[arg(long, env = "TENSORTIER_INSECURE", value_parser = FalseyValueParser::new())]
    insecure: bool,
}

impl Args {
    fn config(&self) -> Result<Config> {
        let flags = [
            ("--listen", "node.listen", &self.listen),
            ("--admin", "node.admin", &self.admin),
            ("--dram", "dram.capacity", &self.dram),
        ];
        let flags: Vec<_> = flags
            .into_iter()
            .filter_map(|(name, setting, value)| {
                Some(Flag { name, setting, value: value.as_ref()? })
            })
            .collect();
        let variable =
            |name: &str| std::env::var_os(name).map(|value| value.to_string_lossy().into_owned());
        let config = Config::load(self.config.as_deref(), variable, &flags)?;
        let open =
            [config.listen, config.admin].into_iter().find(|address| !address.ip().is_loopback());
        if let Some(address) = open.filter(|_| config.token_file.is_none() && !self.insecure) {
            bail!(
                "anyone who reaches {address} could use this node; set security.token_file, or pass --insecure"
            );
        }
        Ok(config)
    }
}

pub fn node_runtime() -> Result<Runtime> {
    Ok(tokio::runtime::Builder::new_multi_thread().thread_name("tt-node").enable_all().build()?)
}

/// A panic may leave the index half changed, and no answer is better than a wrong one.
fn abort_on_panic() {
    let report_panic = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report_panic(panic);
        std::process::abort();
    }));
}

pub fn run(args: Args) -> Result<()> {
    let config = args.config()?;
    let logs = tracing_subscriber::fmt().with_max_level(config.log_level).with_target(false);
    let _ = logs
        .with_ansi(std::io::stderr().is_terminal())
        .with_writer(std::io::stderr)
        .log_internal_errors(false)
        .try_init();
    tensortier_platform::memory::share_one_heap();
    let runtime = node_runtime()?;
    let served = runtime.block_on(async {
        let (mut terminate, mut interrupt) =
            (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
        let mut stop = std::pin::pin!(async move {
            tokio::select! {
                _ = terminate.recv() => {}
                _ = interrupt.recv() => {}
            }
        });
        tokio::select! {
            server = Server::start(&config) => {
                abort_on_panic();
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
