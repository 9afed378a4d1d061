//! The file of `outboard run --trace`: a JSON array, to which each of the program's processes appends its events.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

pub struct TraceFile {
    /// Absolute, since the program may change its directory.
    pub path: PathBuf,
    file: File,
}

impl TraceFile {
    pub fn create(path: &Path) -> Result<Self> {
        let create_file = || {
            fs::write(path, "[\n")?;
            anyhow::Ok(Self { path: std::path::absolute(path)?, file: File::options().append(true).open(path)? })
        };
        create_file().with_context(|| format!("cannot create the trace file {}", path.display()))
    }

    /// Closes the array. Every event ends with a comma, so one more has to follow.
    pub fn finish(mut self) -> Result<()> {
        writeln!(
            self.file,
            r#"{{"ph":"M","name":"process_name","pid":{},"args":{{"name":"outboard run"}}}}]"#,
            std::process::id()
        )
        .with_context(|| format!("cannot write to the trace file {}", self.path.display()))?;
        eprintln!("outboard: wrote {}; open it at https://ui.perfetto.dev", self.path.display());
        Ok(())
    }
}
