use crate::config::{Config, Document, Problem, Purpose, Variables};
use crate::text::escape_json;
use anyhow::Result;
use std::io::{self, Write};
use std::path::PathBuf;

#[derive(clap::Subcommand)]
pub enum Command {
    /// List every problem of a file and of the TENSORTIER_* variables, and exit with 1 if `serve` would refuse them
    Check {
        /// TOML or JSON, or - for standard input
        file: PathBuf,
        /// Judge it as `serve --insecure` would [env: TENSORTIER_INSECURE]
        #[arg(long)]
        insecure: bool,
        /// It is meant for another host, so open no file that it names and look up no name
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
    let purpose = Purpose { is_local: !other_host, insecure };
    let variables = Variables::of_this_process();
    let checked = Document::read(&file).map(|it| Config::check(&it, &variables, &[], purpose));
    if json {
        let report = match &checked {
            Ok(checked) => {
                serde_json::json!({ "errors": checked.errors, "warnings": checked.warnings })
            }
            Err(error) => {
                serde_json::json!({ "errors": [Problem::new(format_args!("{error:#}"))], "warnings": [] })
            }
        };
        // A reader that has gone must not turn an invalid file into a success.
        let _ = writeln!(io::stdout(), "{}", escape_json(&format!("{report:#}")));
    }
    let checked = checked?;
    checked.warnings.iter().for_each(|warning| eprintln!("warning: {warning}"));
    checked.accept()?;
    if !json {
        writeln!(io::stdout(), "{file:?} is valid")?;
    }
    Ok(())
}
