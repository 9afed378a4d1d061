//! Interactive confirmation of destructive commands.

use std::io::{IsTerminal, stdin};

use anyhow::{Result, ensure};

/// Asks `question` on the terminal, and fails unless the answer is yes. `assume_yes` is the command's `--yes` flag.
pub fn confirm(question: &str, assume_yes: bool) -> Result<()> {
    if assume_yes {
        return Ok(());
    }
    ensure!(stdin().is_terminal(), "nothing was changed; pass --yes to confirm: {question}");
    eprint!("{question} [y/N] ");
    let mut response = String::new();
    stdin().read_line(&mut response)?;
    ensure!(["y", "yes"].contains(&response.trim().to_lowercase().as_str()), "nothing was changed");
    Ok(())
}
