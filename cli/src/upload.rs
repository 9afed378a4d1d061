//! Sending a large file over D-Bus.

use std::io::Read;

use anyhow::{Context, Result};
use outboard_dbus::vm::Bytes;

/// Large enough to hide the round trips, and small enough for a slow link and a slow disk within one call's timeout.
const CHUNK_BYTES: u64 = 2 << 20;

/// Calls `send` with each chunk of `image`.
pub async fn upload_in_chunks(mut image: impl Read, send: impl AsyncFn(Bytes) -> Result<()>) -> Result<()> {
    loop {
        let mut chunk = Vec::new();
        if (&mut image).take(CHUNK_BYTES).read_to_end(&mut chunk).context("cannot read the image")? == 0 {
            return Ok(());
        }
        send(Bytes(chunk)).await?;
    }
}
