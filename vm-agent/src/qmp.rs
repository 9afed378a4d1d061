//! A client of the QEMU Machine Protocol, for commands without arguments.

use std::path::Path;

use anyhow::{Context, Result, bail};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;

pub struct Qmp(BufReader<UnixStream>);

impl Qmp {
    pub async fn connect(socket: &Path) -> Result<Self> {
        let mut qmp = Self(BufReader::new(UnixStream::connect(socket).await?));
        qmp.execute("qmp_capabilities").await?;
        Ok(qmp)
    }

    /// Sends `command` and returns its result, skipping the greeting and any events.
    pub async fn execute(&mut self, command: &str) -> Result<Value> {
        self.0.write_all(format!("{}\n", json!({ "execute": command })).as_bytes()).await?;
        loop {
            let line = (&mut self.0).lines().next_line().await?.context("QEMU closed its monitor")?;
            let mut message: Value = serde_json::from_str(&line)?;
            if let Some(error) = message.get("error") {
                bail!("QEMU refused {command}: {}", error["desc"]);
            }
            if let Some(result) = message.get_mut("return") {
                return Ok(result.take());
            }
        }
    }
}
