//! The `config check` and `config default` subcommands.

use crate::config::{CheckOptions, Config, Document, Problem, Variables};
use crate::text::escape_json;
use anyhow::Result;
use std::io::{self, Write};
use std::path::PathBuf;

#[derive(clap::Subcommand)]
pub enum Command {
    /// List every problem of a file and of the TENSORTIER_* variables, and exit with 1 if `serve`
    /// would refuse them
    Check {
        /// TOML or JSON, or - for standard input
        file: PathBuf,
        /// Validate it as `serve --insecure` would [env: TENSORTIER_INSECURE]
        #[arg(long)]
        insecure: bool,
        /// The file is for another host: open none of the files that it names, and resolve no host
        /// name
        #[arg(long)]
        other_host: bool,
        #[arg(long)]
        json: bool,
    },
    /// Print every setting, commented out, with its default
    Default,
}

pub fn run(command: Command) -> Result<()> {
    let Command::Check { file, insecure, other_host, json } = command else {
        return Ok(io::stdout().write_all(Config::commented_default().as_bytes())?);
    };
    let options = CheckOptions { is_local: !other_host, insecure };
    let variables = Variables::of_this_process();
    let checked = Document::read(&file).map(|it| Config::check(&it, &variables, &[], options));
    if json {
        let report = match &checked {
            Ok(checked) => {
                serde_json::json!({ "errors": checked.errors, "warnings": checked.warnings })
            }
            Err(error) => {
                serde_json::json!({ "errors": [Problem::new(format_args!("{error:#}"))], "warnings": [] })
            }
        };
        // A broken pipe is ignored here. Returned as an error, it would exit with 0 even for an
        // invalid file.
        let _ = writeln!(io::stdout(), "{}", escape_json(&format!("{report:#}")));
    }
    let checked = checked?;
    for warning in &checked.warnings {
        eprintln!("warning: {warning}");
    }
    checked.into_config()?;
    if !json {
        writeln!(io::stdout(), "{file:?} is valid")?;
    }
    Ok(())
}
