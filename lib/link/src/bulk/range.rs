//! The source, destination and length of a transfer.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    ToWorker,
    ToClient,
}

#[derive(Clone, Copy, Debug)]
pub struct TransferRange {
    pub direction: Direction,
    /// The start address in the client.
    pub local: usize,
    /// The start address in the worker's arena.
    pub remote: usize,
    pub len: usize,
}

impl TransferRange {
    /// Splits the range into consecutive chunks of at most `chunk_len` bytes.
    pub fn split(self, chunk_len: usize) -> impl Iterator<Item = Self> {
        (0..self.len).step_by(chunk_len).map(move |offset| Self {
            local: self.local + offset,
            remote: self.remote + offset,
            len: chunk_len.min(self.len - offset),
            ..self
        })
    }
}
