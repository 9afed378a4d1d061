//! Listeners for the driver's log messages and device notifications.

use std::sync::Arc;

use parking_lot::Mutex;

/// Receives the event's numeric argument and its payload.
type Listener = Arc<dyn Fn(usize, &[u8]) + Send + Sync>;

/// A listener's id is its index. Entries are never removed: the driver stops calling an unregistered listener.
#[derive(Default)]
pub struct ListenerRegistry(Mutex<Vec<Listener>>);

impl ListenerRegistry {
    /// Returns the id of `listener`.
    pub fn register(&self, listener: impl Fn(usize, &[u8]) + Send + Sync + 'static) -> usize {
        let mut listeners = self.0.lock();
        listeners.push(Arc::new(listener));
        listeners.len() - 1
    }

    /// Runs listener `id`. CUDA forbids listeners to make CUDA calls, so this may run on the thread that reads the link.
    pub fn notify(&self, id: usize, argument: usize, payload: &[u8]) {
        let listener = self.0.lock().get(id).cloned();
        listener.inspect(|listener| listener(argument, payload));
    }
}
