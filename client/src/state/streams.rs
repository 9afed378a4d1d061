//! Streams that the client created through the driver.

use outboard_calls::{Stream, types::Context};
use parking_lot::RwLock;
use rustc_hash::FxHashMap;

#[derive(Clone, Copy)]
pub struct StreamState {
    pub context: Context,
    /// The stream does not synchronize with the legacy stream.
    pub is_non_blocking: bool,
}

#[derive(Default)]
pub struct StreamRegistry(RwLock<FxHashMap<Stream, StreamState>>);

impl StreamRegistry {
    pub fn insert(&self, stream: Stream, state: StreamState) {
        self.0.write().insert(stream, state);
    }

    #[inline]
    pub fn get(&self, stream: Stream) -> Option<StreamState> {
        self.0.read().get(&stream).copied()
    }

    pub fn remove(&self, stream: Stream) {
        self.0.write().remove(&stream);
    }

    /// Removes every stream of `context`.
    pub fn remove_context(&self, context: Context) {
        self.0.write().retain(|_, stream| stream.context != context);
    }
}
