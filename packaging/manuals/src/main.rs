//! Writes the programs' man pages and shell completions below the directory in its argument, which becomes
//! `/usr/share`.

use std::{env, fs, path::PathBuf};

use anyhow::{Context, Result};
use clap_complete::Shell;

const COMPLETIONS: [(Shell, &str); 3] = [
    (Shell::Bash, "bash-completion/completions"),
    (Shell::Fish, "fish/vendor_completions.d"),
    (Shell::Zsh, "zsh/vendor-completions"),
];

fn main() -> Result<()> {
    let share_directory = PathBuf::from(env::args_os().nth(1).context("usage: outboard-manuals DIR")?);
    let create_directory = |name| fs::create_dir_all(share_directory.join(name)).map(|()| share_directory.join(name));
    for mut command in [outboard_cli::command(), gpu_serverd::command(), image_build::command(), vm_agent::command()] {
        clap_mangen::generate_to(command.clone(), create_directory("man/man1")?)?;
        let program = command.get_name().to_owned();
        for (shell, name) in COMPLETIONS {
            clap_complete::generate_to(shell, &mut command, &program, create_directory(name)?)?;
        }
    }
    Ok(())
}
