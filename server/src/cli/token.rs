//! `token create`.

use super::{flags, serve};
use crate::config::{Flag, Input};
use anyhow::{Context, Result};
use std::io::{self, Write};
use std::path::PathBuf;
use std::time::{Duration, SystemTime};
use tensortier_common::access::{Grant, Role};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Print a token that is good for some namespaces only
    Create(CreateArgs),
}

#[derive(clap::Args)]
pub struct CreateArgs {
    /// A namespace, in which * stands for any run of characters. It may be given several times
    #[arg(long, value_name = "PATTERN", required = true, value_parser = pattern)]
    namespace: Vec<String>,
    /// read, or write, which includes it
    #[arg(long, value_parser = flags::keyword::<Role>)]
    role: Role,
    /// How long it lasts, such as 12h [default: until the cluster's token changes]
    #[arg(long, value_name = "DURATION", value_parser = flags::ttl)]
    ttl: Option<Duration>,
    /// The file with the cluster's token [default: as for serve]
    #[arg(long, value_name = "FILE")]
    token_file: Option<String>,
    /// A node's configuration, whose security.token_file is used [env: TENSORTIER_CONFIG]
    #[arg(long, value_name = "FILE", value_parser = |text: &str| flags::file(text.into()))]
    config: Option<PathBuf>,
}

fn pattern(text: &str) -> Result<String, String> {
    match text.contains(',') {
        true => Err("give --namespace once for each; only * matches a comma in a name".into()),
        false => Input::from(text).namespace(),
    }
}

pub fn run(Command::Create(args): Command) -> Result<()> {
    let grant = Grant::new(args.namespace, args.role, args.ttl, SystemTime::now())?;
    let flag = |value| Flag { name: "--token-file", setting: "security.token_file", value };
    let flag = args.token_file.as_deref().map(flag);
    let config = serve::check_config(args.config, flag.as_slice(), true)?.accept()?;
    let token = config.node_token()?.context(
        "a limited token is made from the cluster's; give that with --token-file or --config",
    )?;
    Ok(writeln!(io::stdout(), "{}", token.limit(&grant)?)?)
}
