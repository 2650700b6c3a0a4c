//! `token create`.

use crate::node::Token as TokenFile;
use anyhow::Result;
use std::io::{self, Write};
use std::path::PathBuf;
use std::time::{Duration, SystemTime};
use tensortier_common::access::{Grant, Role};
use tensortier_transport::Token;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Print a token that is good for some namespaces only
    Create(CreateArgs),
}

#[derive(clap::Args)]
pub struct CreateArgs {
    /// A namespace, in which * stands for any run of characters. It may be given several times
    #[arg(long, value_name = "PATTERN", required = true)]
    namespace: Vec<String>,
    /// read, or write, which includes it
    #[arg(long)]
    role: Role,
    /// How long it lasts, such as 12h [default: until the cluster's token changes]
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
    ttl: Option<Duration>,
    /// The file with the cluster's token, as in security.token_file
    #[arg(long, value_name = "FILE", env = "TENSORTIER_TOKEN_FILE")]
    token_file: PathBuf,
}

pub fn run(Command::Create(args): Command) -> Result<()> {
    let grant = Grant::new(args.namespace, args.role, args.ttl, SystemTime::now())?;
    let token = Token::parse(&TokenFile::read(&args.token_file)?.into_secret())?;
    Ok(writeln!(io::stdout(), "{}", token.limit(&grant)?)?)
}
