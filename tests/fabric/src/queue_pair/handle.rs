//! Starts and stops a queue pair's adapter thread.

use std::{
    io,
    sync::{Arc, atomic::Ordering::SeqCst},
    thread::JoinHandle,
};

use ibverbs_sys::ibv_qp_cap;

use super::state::QueuePair;
use crate::{adapter::Adapter, completion_queue::CompletionQueue};

pub struct QueuePairHandle {
    pub queue_pair: Arc<QueuePair>,
    adapter_thread: Option<JoinHandle<()>>,
}

impl QueuePairHandle {
    pub fn start(
        adapter: &Arc<Adapter>,
        send_completions: &Arc<CompletionQueue>,
        receive_completions: &Arc<CompletionQueue>,
        limits: ibv_qp_cap,
    ) -> io::Result<Self> {
        let queue_pair = Arc::new(QueuePair::new(adapter, send_completions, receive_completions, limits)?);
        for queue in [send_completions, receive_completions] {
            queue.source.get_or_init(|| Arc::<QueuePair>::downgrade(&queue_pair));
        }
        let thread_queue_pair = queue_pair.clone();
        let thread = outboard_link::spawn_thread("modelled-fabric", move || thread_queue_pair.run_adapter_thread())?;
        Ok(Self { queue_pair, adapter_thread: Some(thread) })
    }
}

impl Drop for QueuePairHandle {
    fn drop(&mut self) {
        self.queue_pair.is_closing.store(true, SeqCst);
        self.queue_pair.has_failed.store(true, SeqCst);
        self.queue_pair.incoming.wake();
        let _ = self.adapter_thread.take().map(JoinHandle::join);
        self.queue_pair.incoming.unlink();
    }
}
