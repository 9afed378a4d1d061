//! Dedicated threads for stream capture. The driver binds a capture to the thread that began it.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        mpsc::{Receiver, SyncSender, sync_channel},
    },
    time::Duration,
};

use outboard_calls::wire::{RequestHeader, flag};
use outboard_link::SpinWait;
use parking_lot::Mutex;

use super::job::{Job, ThreadState};
use crate::{dispatch::Dispatcher, process::spawn_thread};

/// How long either side polls for a job before it blocks.
const SPIN_TIMEOUT: Duration = Duration::from_micros(500);

#[derive(Default)]
pub struct CaptureThreads {
    /// The thread of each capturing client thread, by the client thread's id.
    active: Mutex<BTreeMap<u32, CaptureThread>>,
    /// The thread that was released last. Starting one takes as long as capturing a hundred launches.
    spare: Mutex<Option<CaptureThread>>,
}

impl CaptureThreads {
    /// Any thread can add a posted call to a capture, since the driver's per-thread checks never apply to one.
    #[inline]
    pub fn is_required(header: &RequestHeader) -> bool {
        header.has_flag(flag::DEDICATED_THREAD) && header.has_flag(flag::REPLY | flag::RELEASE_THREAD)
    }

    /// Runs `job` on the capture thread of its client thread, and returns it for reuse.
    pub fn run_job(&self, dispatcher: &Arc<Dispatcher>, job: Job) -> Job {
        let (client_thread, is_last) = (job.header.thread, job.header.has_flag(flag::RELEASE_THREAD));
        let existing = self.active.lock().remove(&client_thread).or_else(|| self.spare.lock().take());
        let thread = existing.unwrap_or_else(|| CaptureThread::start(dispatcher.clone()));
        let completed = thread.pending_jobs.send(job).ok().and_then(|()| receive_job(&thread.completed_jobs));
        if is_last {
            *self.spare.lock() = Some(thread);
        } else {
            self.active.lock().insert(client_thread, thread);
        }
        completed.expect("a capture thread runs until its channels are dropped")
    }
}

/// The thread exits when this is dropped.
struct CaptureThread {
    pending_jobs: SyncSender<Job>,
    completed_jobs: Receiver<Job>,
}

impl CaptureThread {
    fn start(dispatcher: Arc<Dispatcher>) -> Self {
        let (pending_jobs, job_receiver) = sync_channel::<Job>(1);
        let (completion_sender, completed_jobs) = sync_channel(1);
        spawn_thread("capture", move || {
            let mut thread_state = ThreadState::default();
            while let Some(mut job) = receive_job(&job_receiver) {
                thread_state.apply(&job.header);
                dispatcher.dispatch(&mut job.message);
                let _ = completion_sender.send(job);
            }
        });
        Self { pending_jobs, completed_jobs }
    }
}

fn receive_job(receiver: &Receiver<Job>) -> Option<Job> {
    let mut spin = SpinWait::new(SPIN_TIMEOUT);
    loop {
        match receiver.try_recv() {
            Ok(job) => return Some(job),
            Err(_) if spin.spin_once() => {}
            Err(_) => return receiver.recv().ok(),
        }
    }
}
