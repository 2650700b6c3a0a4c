//! The flags of the `weights` subcommands, their connection and their reports.

use super::checkpoint::Checkpoint;
use super::{pull, push};
use crate::cli::connect::{Connect, report_fallback};
use crate::cli::destination::Destination;
use crate::cli::output::print_report;
use crate::cli::progress;
use crate::config::ClientConfig;
use crate::model_report::{Model, ModelVersion};
use crate::text::printable;
use anyhow::{Result, ensure};
use serde::Serialize;
use std::fmt;
use std::io::{self, IsTerminal, Write};
use std::path::{Path, PathBuf};
use tensortier_client::Client;
use tensortier_client::weights::{PublishOptions, Weights, WeightsOptions, list_models};
use tensortier_common::ByteSize;

#[derive(clap::Subcommand)]
pub enum Command {
    /// List the models and their versions
    Ls(ListArgs),
    /// Store the safetensors files of a checkpoint as one new version
    Push(PushArgs),
    /// Write a version to one safetensors file
    Pull(PullArgs),
    /// Remove one version of a model, or all of them
    Rm(RemoveArgs),
}

pub async fn run(command: Command) -> Result<()> {
    match command {
        Command::Ls(args) => list(args).await,
        Command::Push(args) => push(args).await,
        Command::Pull(args) => pull(args).await,
        Command::Rm(args) => remove(args).await,
    }
}

async fn connect(name: &str, config: ClientConfig, options: WeightsOptions) -> Result<Weights> {
    let weights = Weights::connect(name, &config.addresses, config.options, options).await?;
    report_fallback(weights.client());
    Ok(weights)
}

#[derive(clap::Args)]
pub struct ListArgs {
    /// List only this model
    name: Option<String>,
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    connect: Connect,
}

async fn list(args: ListArgs) -> Result<()> {
    let config = args.connect.config_for_weights()?;
    let namespace = config.options.namespace.clone();
    let models = match args.name {
        None => list_models(&Client::connect(&config.addresses, config.options).await?).await?,
        Some(name) => {
            let versions = connect(&name, config, Default::default()).await?.versions().await?;
            ensure!(
                !versions.is_empty(),
                "namespace {namespace:?} has no version of model {name:?}"
            );
            vec![(name, versions)]
        }
    };
    let models = models.into_iter().map(Model::from).collect();
    print_report(&Listing { namespace, models }, args.json)
}

#[derive(Serialize)]
struct Listing {
    namespace: String,
    models: Vec<Model>,
}

impl fmt::Display for Listing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.models.is_empty() {
            writeln!(f, "no models in namespace {:?}", self.namespace)?;
        }
        for Model { name, versions } in &self.models {
            writeln!(f, "{}", printable(name.as_bytes()))?;
            for ModelVersion { version, tensors, bytes, published, .. } in versions {
                let size = ByteSize(*bytes);
                writeln!(
                    f,
                    "  version {version}: {tensors} tensors, {size}, published {published}"
                )?;
            }
        }
        Ok(())
    }
}

/// What a push or a pull has moved.
#[derive(Serialize)]
struct Moved {
    #[serde(skip)]
    verb: &'static str,
    name: String,
    version: u64,
    tensors: u64,
    bytes: u64,
}

impl fmt::Display for Moved {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { verb, name, version, tensors, bytes } = self;
        let (name, size) = (printable(name.as_bytes()), ByteSize(*bytes));
        write!(f, "{verb} version {version} of {name} ({tensors} tensors, {size})")
    }
}

#[derive(clap::Args)]
pub struct PushArgs {
    /// The model's name
    name: String,
    /// Safetensors files, a model.safetensors.index.json, or a directory with either
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// It must be higher than every version that is kept [default: the newest plus one]
    #[arg(long, value_name = "N")]
    version: Option<u64>,
    /// Leave this many of the newest versions, and remove the others
    #[arg(long, value_name = "N", default_value_t = WeightsOptions::default().keep)]
    keep: usize,
    /// Return only once the version is synced to the file tiers
    #[arg(long)]
    durable: bool,
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    connect: Connect,
}

async fn push(args: PushArgs) -> Result<()> {
    let checkpoint = Checkpoint::open(&args.files)?;
    let mut config = args.connect.config_for_weights()?;
    config.options.create_namespace = true;
    let mut options = WeightsOptions::default();
    options.keep = args.keep;
    options.durable = args.durable;
    let weights = connect(&args.name, config, options).await?;
    let mut options = PublishOptions::default();
    options.version = args.version;
    let mut publication = weights.begin(options).await?;
    let pushed = push::push(checkpoint, &mut publication).await;
    let (tensors, bytes) = match pushed {
        Ok(counts) => counts,
        Err(error) => {
            // After a failure to store, the commit only has the nodes free at once what they have taken.
            if error.is::<tensortier_client::Error>() {
                let _ = publication.commit().await;
            }
            return Err(error);
        }
    };
    let spinner = progress::spinner("committing");
    let version = publication.commit().await?;
    drop(spinner);
    print_report(&Moved { verb: "pushed", name: args.name, version, tensors, bytes }, args.json)
}

#[derive(clap::Args)]
pub struct PullArgs {
    /// The model's name
    name: String,
    /// The file to write, or - for standard output
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    /// [default: the newest]
    #[arg(long, value_name = "N")]
    version: Option<u64>,
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    connect: Connect,
}

async fn pull(args: PullArgs) -> Result<()> {
    let is_standard_output = ["-", "/dev/stdout"].map(Path::new).contains(&args.output.as_path());
    if is_standard_output {
        ensure!(!args.json, "the file and --json cannot both go to standard output");
        ensure!(!io::stdout().is_terminal(), "standard output is a terminal; name a file");
    }
    let mut options = WeightsOptions::default();
    // Copies are for engines that load the same version at once, and would evict a cache's entries.
    options.fan_out = false;
    let weights = connect(&args.name, args.connect.config_for_weights()?, options).await?;
    let opened = weights.open(args.version).await?;
    let fill = async |destination: &mut Destination| pull::pull(&opened, destination).await;
    let (tensors, bytes) = Destination::write(&args.output, fill).await?;
    if is_standard_output {
        return Ok(());
    }
    let version = opened.info().version;
    print_report(&Moved { verb: "pulled", name: args.name, version, tensors, bytes }, args.json)
}

#[derive(clap::Args)]
pub struct RemoveArgs {
    /// The model's name
    name: String,
    /// Remove only this version [default: all]
    #[arg(long, value_name = "N")]
    version: Option<u64>,
    /// Return only once the removal is synced to the file tiers
    #[arg(long)]
    durable: bool,
    #[command(flatten)]
    connect: Connect,
}

async fn remove(args: RemoveArgs) -> Result<()> {
    let mut options = WeightsOptions::default();
    options.durable = args.durable;
    let weights = connect(&args.name, args.connect.config_for_weights()?, options).await?;
    weights.remove(args.version).await?;
    let which = args.version.map_or("all versions".into(), |it| format!("version {it}"));
    Ok(writeln!(io::stdout(), "removed {which} of {}", printable(args.name.as_bytes()))?)
}
