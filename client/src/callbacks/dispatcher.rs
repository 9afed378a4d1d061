//! The thread that runs callbacks. A callback may block, so it cannot run on the thread that reads the link.

use std::{
    sync::{OnceLock, mpsc},
    time::Duration,
};

use outboard_calls::wire::WorkerMessage;
use outboard_link::SpinWait;

/// How long the thread spins for the next callback before it sleeps.
const SPIN_TIMEOUT: Duration = Duration::from_micros(300);

/// The connection whose callbacks a dispatcher runs.
pub trait CallbackRunner: Sync {
    /// Processes messages that have arrived. Polling saves waking the reader thread for each of a series of callbacks.
    fn poll_link(&self);

    /// Runs the callback that `message` announces.
    fn run_callback(&self, message: &WorkerMessage);
}

#[derive(Default)]
pub struct CallbackDispatcher {
    queue: OnceLock<std::io::Result<mpsc::Sender<WorkerMessage>>>,
}

impl CallbackDispatcher {
    /// Queues `message` for `runner`. The first call starts the thread, and all calls fail if that fails.
    pub fn enqueue(&self, runner: &'static impl CallbackRunner, message: WorkerMessage) -> Result<(), &std::io::Error> {
        let queue = self.queue.get_or_init(|| {
            let (sender, receiver) = mpsc::channel();
            outboard_link::spawn_thread("outboard-calls", move || run_callbacks(runner, &receiver)).map(|_| sender)
        });
        queue.as_ref().map(|queue| _ = queue.send(message))
    }
}

fn run_callbacks(runner: &impl CallbackRunner, queue: &mpsc::Receiver<WorkerMessage>) {
    loop {
        let mut spin = SpinWait::new(SPIN_TIMEOUT);
        let poll_queue = || {
            runner.poll_link();
            queue.try_recv()
        };
        let polled = std::iter::from_fn(|| spin.spin_once().then(poll_queue)).find_map(Result::ok);
        let Some(message) = polled.or_else(|| queue.recv().ok()) else { return };
        runner.run_callback(&message);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    struct RecordingRunner(mpsc::Sender<usize>);

    impl CallbackRunner for RecordingRunner {
        fn poll_link(&self) {}

        fn run_callback(&self, message: &WorkerMessage) {
            self.0.send(message.subject).unwrap();
        }
    }

    #[test]
    fn callbacks_run_in_arrival_order() {
        let (dispatcher, (sender, receiver)) = (CallbackDispatcher::default(), mpsc::channel());
        let runner = &*Box::leak(Box::new(RecordingRunner(sender)));
        for subject in 0..100 {
            dispatcher.enqueue(runner, WorkerMessage { subject, ..WorkerMessage::default() }).unwrap();
        }
        assert!(receiver.iter().take(100).eq(0..100));
    }
}
