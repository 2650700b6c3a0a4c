//! How client commands find their node.

use crate::config::Config;
use crate::node::Token;
use crate::server::Server;
use anyhow::Result;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;
use tensortier_client::{Client, DEFAULT_ADDRESS, NamespaceKind, Options, Transport};
use tensortier_transport::rdma;
use tokio::runtime::Runtime;
use tokio::sync::oneshot;

#[derive(clap::Args)]
#[command(next_help_heading = "Connection")]
pub struct Connect {
    /// The node, or several separated by commas [default: 127.0.0.1:7400]
    #[arg(long, value_name = "ADDR", value_delimiter = ',')]
    pub address: Vec<String>,
    /// [default: default]
    #[arg(long, value_name = "NAME", env = "TENSORTIER_NAMESPACE")]
    namespace: Option<String>,
    /// auto, shm, rdma, tcp or quic
    #[arg(long, default_value_t, env = "TENSORTIER_TRANSPORT")]
    transport: Transport,
    /// How long the node may stay silent
    #[arg(long, value_name = "SECONDS", default_value = "10", value_parser = seconds)]
    timeout: Duration,
    /// A file with the node's token
    #[arg(long, value_name = "FILE", env = "TENSORTIER_TOKEN_FILE")]
    token_file: Option<PathBuf>,
    /// The authority of the node's certificate, in PEM
    #[arg(long, value_name = "FILE", env = "TENSORTIER_CA_FILE")]
    ca_file: Option<PathBuf>,
    /// A client certificate in PEM, for a node that demands one
    #[arg(long, value_name = "FILE", env = "TENSORTIER_CERT_FILE")]
    cert_file: Option<PathBuf>,
    /// Its key [default: in --cert-file]
    #[arg(long, value_name = "FILE", env = "TENSORTIER_KEY_FILE")]
    key_file: Option<PathBuf>,
}

pub fn seconds(text: &str) -> Result<Duration, String> {
    let duration = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    duration.ok_or_else(|| "expected a number of seconds".into())
}

impl Connect {
    pub fn options(&self) -> Result<Options> {
        let mut options = Options::default();
        options.namespace = self.namespace.clone().unwrap_or(options.namespace);
        // Looking into a misspelt namespace should not leave it behind.
        options.create_namespace = false;
        options.transport = self.transport;
        options.timeout = self.timeout;
        options.token =
            self.token_file.as_deref().map(Token::read).transpose()?.map(Token::into_secret);
        options.ca_file = self.ca_file.clone();
        (options.cert_file, options.key_file) = (self.cert_file.clone(), self.key_file.clone());
        Ok(options)
    }

    pub fn addresses(&self) -> Vec<String> {
        if !self.address.is_empty() {
            return self.address.clone();
        }
        let fallback = std::env::var("TENSORTIER_ADDRESS").ok().filter(|text| !text.is_empty());
        fallback.as_deref().unwrap_or(DEFAULT_ADDRESS).split(',').map(Into::into).collect()
    }

    /// A client that verifies what it gets.
    pub async fn client(&self, kind: Option<NamespaceKind>) -> Result<Client> {
        let mut options = self.options()?;
        (options.kind, options.verify) = (kind, true);
        let client = Client::connect(&self.addresses(), options).await?;
        if let Some(line) = client.describe_fallback() {
            eprintln!("{line}");
        }
        Ok(client)
    }

    /// Runs a measurement in a namespace of its own, on the node at `--address` or else on one
    /// that is started with `config`. The namespace is dropped afterwards, also on Ctrl-C.
    pub async fn measure<T>(
        &self,
        config: Config,
        verify: bool,
        work: impl AsyncFnOnce(&Client) -> Result<T>,
    ) -> Result<T> {
        let mut options = self.options()?;
        let prefix = self.namespace.as_deref().unwrap_or("scratch");
        options.namespace = format!("{prefix}-{:016x}", tensortier_transport::random_id() as u64);
        (options.kind, options.verify) = (Some(NamespaceKind::Cache), verify);
        let own = if self.address.is_empty() { Some(OwnNode::start(config).await?) } else { None };
        let addresses =
            own.as_ref().map_or_else(|| self.address.clone(), |own| vec![own.address.to_string()]);
        let measuring = async {
            let client = Client::connect(&addresses, options).await?;
            let measured = tokio::select! {
                measured = work(&client) => measured,
                _ = tokio::signal::ctrl_c() => Err(anyhow::anyhow!("interrupted")),
            };
            let dropped = client.drop_namespace().await;
            measured.and_then(|measured| Ok(dropped.map(|()| measured)?))
        };
        let measured = measuring.await;
        if let Some(own) = own {
            own.stop().await;
        }
        measured
    }
}

/// A node on threads of this process, on free loopback ports.
struct OwnNode {
    address: SocketAddr,
    stop: oneshot::Sender<()>,
    serving: tokio::task::JoinHandle<Result<()>>,
    runtime: Runtime,
}

impl OwnNode {
    async fn start(config: Config) -> Result<Self> {
        let anywhere = (Ipv4Addr::LOCALHOST, 0).into();
        let rdma = rdma::Settings::for_devices(&[]).map_err(anyhow::Error::msg)?;
        let config = Config { listen: anywhere, admin: anywhere, rdma, ..config };
        let runtime = super::serve::node_runtime()?;
        let starting = runtime.spawn(async move {
            let server = Server::start(&config).await?;
            anyhow::Ok((server.address()?, server))
        });
        let (address, server) = match starting.await.map_err(anyhow::Error::from).flatten() {
            Ok(started) => started,
            Err(error) => {
                runtime.shutdown_background();
                return Err(error);
            }
        };
        let (stop, stopped) = oneshot::channel();
        let serving = runtime.spawn(server.serve(async { _ = stopped.await }));
        Ok(Self { address, stop, serving, runtime })
    }

    async fn stop(self) {
        drop(self.stop);
        let _ = self.serving.await;
        self.runtime.shutdown_background();
    }
}
