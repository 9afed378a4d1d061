//! A guest's serial port. Recent output is kept in memory only, so a guest cannot fill the host's disk by printing.

use std::collections::VecDeque;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use outboard_dbus::vm::{Bytes, ConsoleOutput};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::net::unix::OwnedWriteHalf;
use tokio::sync::{Mutex, watch};
use tokio::task::JoinSet;
use tokio::time::timeout;

const HISTORY_BYTES: usize = 256 << 10;
/// Well below the timeout of a D-Bus call.
const IO_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Default)]
struct History {
    bytes: VecDeque<u8>,
    /// The total number of bytes ever appended.
    end: u64,
}

impl History {
    fn append(&mut self, bytes: &[u8]) {
        self.bytes.extend(bytes);
        self.bytes.drain(..self.bytes.len().saturating_sub(HISTORY_BYTES));
        self.end += bytes.len() as u64;
    }

    /// Returns the retained output from `position` on. A position past the end comes from an earlier agent process, so
    /// the whole history is returned.
    fn read_from(&self, position: u64) -> ConsoleOutput {
        let count =
            self.end.checked_sub(position).and_then(|count| usize::try_from(count).ok()).unwrap_or(HISTORY_BYTES);
        let bytes = self.bytes.range(self.bytes.len().saturating_sub(count)..).copied().collect();
        ConsoleOutput { end: self.end, bytes: Bytes(bytes) }
    }
}

#[derive(Default)]
pub struct Console {
    history: watch::Sender<History>,
    input: Mutex<Option<OwnedWriteHalf>>,
}

impl Console {
    /// Collects output until the returned set is dropped. The connection fails only if QEMU has exited.
    pub async fn attach(&self, socket: &Path) -> JoinSet<()> {
        let mut reader = JoinSet::new();
        if let Ok((mut output, input)) = UnixStream::connect(socket).await.map(UnixStream::into_split) {
            *self.input.lock().await = Some(input);
            let history = self.history.clone();
            reader.spawn(async move {
                let mut buffer = [0; 4096];
                while let Ok(length @ 1..) = output.read(&mut buffer).await {
                    history.send_modify(|history| history.append(&buffer[..length]));
                    // A serial port delivers one byte at a time, so let some accumulate.
                    tokio::time::sleep(Duration::from_millis(5)).await;
                }
            });
        }
        reader
    }

    pub async fn read(&self, position: u64) -> ConsoleOutput {
        let _ = timeout(IO_TIMEOUT, self.history.subscribe().wait_for(|history| history.end != position)).await;
        self.history.borrow().read_from(position)
    }

    pub async fn write(&self, bytes: &[u8]) -> Result<()> {
        let write = async { self.input.lock().await.as_mut()?.write_all(bytes).await.ok() };
        timeout(IO_TIMEOUT, write)
            .await
            .context("the guest does not read its serial port")?
            .context("the VM is not running")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn history_returns_retained_output() {
        let mut history = History::default();
        history.append(b"abc");
        for (position, expected) in [(0, "abc"), (2, "c"), (3, ""), (9, "abc")] {
            assert_eq!(history.read_from(position), ConsoleOutput { end: 3, bytes: Bytes(expected.into()) });
        }
        history.append(&vec![b'x'; HISTORY_BYTES]);
        assert!(history.read_from(0).bytes.0 == vec![b'x'; HISTORY_BYTES]);
    }
}
