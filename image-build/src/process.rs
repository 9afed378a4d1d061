//! Running other programs.

use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

const MAX_ERROR_LINES: usize = 25;
const MAX_ERROR_COLUMNS: usize = 300;

/// Runs `command` and returns its standard output. If it fails, the error names `name` and ends with its standard
/// error.
pub fn run_command(name: &str, command: &mut Command) -> Result<String> {
    log::debug!("{command:?}");
    let output =
        command.stdin(Stdio::null()).output().with_context(|| format!("cannot run {name}; is it installed?"))?;
    let stderr = String::from_utf8_lossy(&output.stderr);
    let lines: Vec<_> = stderr.lines().map(|line| format!("  {line:.MAX_ERROR_COLUMNS$}")).collect();
    let tail = lines[lines.len().saturating_sub(MAX_ERROR_LINES)..].join("\n");
    ensure!(output.status.success(), "{name} failed ({}):\n{tail}", output.status);
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}
