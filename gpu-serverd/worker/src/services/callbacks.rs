//! Forwards driver callbacks to the client, and blocks a stream until the client's callback has returned.

use std::{
    collections::BTreeSet,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use outboard_calls::{
    Status,
    wire::{NON_BLOCKING_CALLBACK_BIT, WorkerMessage, notice},
};
use outboard_link::{FlushMode, SpinWait};
use parking_lot::{Condvar, Mutex, MutexGuard};

use super::coherence::Coherence;
use crate::connection::Connection;

/// How long a blocked callback polls for `outboardResume` before it sleeps.
const RESUME_SPIN_TIMEOUT: Duration = Duration::from_micros(300);

pub struct Callbacks {
    connection: Arc<Connection>,
    coherence: Arc<Coherence>,
    next_token: AtomicUsize,
    /// The tokens of callbacks that the client has completed and whose streams are still blocked.
    resumed_tokens: Mutex<BTreeSet<usize>>,
    token_resumed: Condvar,
}

impl Callbacks {
    pub fn new(connection: Arc<Connection>, coherence: Arc<Coherence>) -> Self {
        Self {
            connection,
            coherence,
            next_token: 0.into(),
            resumed_tokens: Mutex::default(),
            token_resumed: Condvar::new(),
        }
    }

    /// Asks the client to run the callback `cookie`, and blocks until [`Self::resume_stream`] unless the cookie has
    /// [`NON_BLOCKING_CALLBACK_BIT`]. Calls `poll_link` while it spins, since every executor may be blocked.
    pub fn run_stream_callback(&self, cookie: usize, status: Status, poll_link: impl Fn()) {
        let token = self.next_token.fetch_add(1, Relaxed);
        self.coherence.flush();
        let header = WorkerMessage { kind: notice::CALLBACK, status, subject: cookie, detail: token };
        self.connection.send(header, &[], FlushMode::Immediate);
        if cookie & NON_BLOCKING_CALLBACK_BIT != 0 {
            return;
        }
        let mut spin = SpinWait::new(RESUME_SPIN_TIMEOUT);
        let mut resumed_tokens = self.resumed_tokens.lock();
        while !resumed_tokens.remove(&token) {
            let is_spinning = MutexGuard::unlocked(&mut resumed_tokens, || {
                poll_link();
                spin.spin_once()
            });
            if !is_spinning && !resumed_tokens.contains(&token) {
                self.token_resumed.wait(&mut resumed_tokens);
            }
        }
    }

    pub fn resume_stream(&self, token: usize) {
        self.resumed_tokens.lock().insert(token);
        self.token_resumed.notify_all();
    }

    /// Forwards a log message or an asynchronous notification to the client's listener `cookie`, without waiting.
    pub fn notify_listener(&self, cookie: usize, argument: usize, payload: &[u8]) {
        let header =
            WorkerMessage { kind: notice::LISTENER_EVENT, status: Status::SUCCESS, subject: cookie, detail: argument };
        self.connection.send(header, payload, FlushMode::Immediate);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::Receiver;

    use super::*;
    use crate::connection::mock::{SentMessage, new_connection};

    fn new_callbacks() -> (Callbacks, Receiver<SentMessage>) {
        let (connection, sent) = new_connection();
        (Callbacks::new(connection.clone(), Arc::new(Coherence::new(connection))), sent)
    }

    #[test]
    fn callback_blocks_until_its_token_is_resumed() {
        let (callbacks, sent) = new_callbacks();
        let poll_count = AtomicUsize::new(0);
        std::thread::scope(|scope| {
            let stream = scope
                .spawn(|| callbacks.run_stream_callback(7, Status::SUCCESS, || _ = poll_count.fetch_add(1, Relaxed)));
            let (header, _) = sent.recv().unwrap();
            assert_eq!((header.kind, header.subject), (notice::CALLBACK, 7));
            callbacks.resume_stream(header.detail + 1);
            while poll_count.load(Relaxed) == 0 && !stream.is_finished() {
                std::thread::yield_now();
            }
            assert!(!stream.is_finished());
            callbacks.resume_stream(header.detail);
        });
    }

    #[test]
    fn non_blocking_callback_returns_without_polling() {
        let (callbacks, sent) = new_callbacks();
        callbacks.run_stream_callback(NON_BLOCKING_CALLBACK_BIT, Status::SUCCESS, || panic!("polled the link"));
        assert_eq!(sent.try_recv().unwrap().0.subject, NON_BLOCKING_CALLBACK_BIT);
    }
}
