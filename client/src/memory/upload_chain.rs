//! Synchronous uploads of a few pageable bytes that need no round trip.
//!
//! Such a copy first synchronizes the legacy stream. That has no observable effect while the stream holds nothing but
//! earlier copies of the kind, so the copy is posted. One synchronization follows the whole *chain*, before any other
//! request.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use outboard_calls::types::Context;
use parking_lot::Mutex;

use crate::error::CudaResult;

#[derive(Default)]
struct ChainState {
    /// The legacy stream of `context` held only uploads after this many submissions.
    submission_count: u64,
    context: Context,
    has_posted_upload: bool,
    is_disabled: bool,
}

#[derive(Default)]
pub struct UploadChain {
    state: Mutex<ChainState>,
    /// `false` only if [`Self::close`] has nothing to do.
    may_be_open: AtomicBool,
}

/// The work that this process has given the GPU.
pub struct GpuActivity {
    /// `None` while a submission is in progress.
    pub submission_count: Option<u64>,
    pub is_idle: bool,
}

impl UploadChain {
    /// Prevents further chains, because another process could observe that a copy has not run yet.
    pub fn disable(&self) {
        self.state.lock().is_disabled = true;
    }

    /// Records that a blocking upload in `context` was submission number `submission_count`.
    pub fn start(&self, context: Context, submission_count: u64) {
        let mut state = self.state.lock();
        if !state.has_posted_upload {
            (state.context, state.submission_count) = (context, submission_count);
        }
    }

    /// Runs `post_upload`, which makes one submission, if the upload can join a chain in `context`.
    pub fn try_extend(
        &self,
        context: Context,
        get_activity: impl FnOnce() -> GpuActivity,
        post_upload: impl FnOnce() -> CudaResult,
    ) -> Option<CudaResult> {
        let mut state = self.state.lock();
        // Set first, so that a submission that `get_activity` misses waits for the lock and then closes the chain.
        self.may_be_open.store(true, SeqCst);
        let GpuActivity { submission_count, is_idle } = get_activity();
        let follows_chain = |&count: &u64| is_idle || (state.context, state.submission_count) == (context, count);
        let count = submission_count.filter(follows_chain).filter(|_| !state.is_disabled)?;
        (state.context, state.submission_count, state.has_posted_upload) = (context, count + 1, true);
        Some(post_upload())
    }

    /// If uploads have been posted, passes their context to `post_synchronization`.
    #[inline]
    pub fn close(&self, post_synchronization: impl FnOnce(Context) -> CudaResult) -> CudaResult {
        if !self.may_be_open.load(SeqCst) {
            return Ok(());
        }
        let mut state = self.state.lock();
        let result =
            if std::mem::take(&mut state.has_posted_upload) { post_synchronization(state.context) } else { Ok(()) };
        self.may_be_open.store(false, SeqCst);
        result
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn try_upload(chain: &UploadChain, context: Context, submission_count: u64, is_idle: bool) -> bool {
        let activity = GpuActivity { submission_count: Some(submission_count), is_idle };
        chain.try_extend(context, || activity, || Ok(())).is_some()
    }

    fn close_chain(chain: &UploadChain) -> Option<Context> {
        let mut synchronized = None;
        chain.close(|context| Ok(_ = synchronized.replace(context))).unwrap();
        synchronized
    }

    #[test]
    fn other_work_ends_a_chain() {
        let chain = UploadChain::default();
        assert!(try_upload(&chain, 1, 5, true) && try_upload(&chain, 1, 6, false));
        assert!(!try_upload(&chain, 2, 7, false) && !try_upload(&chain, 1, 8, false));
    }

    #[test]
    fn chain_is_synchronized_once() {
        let chain = UploadChain::default();
        chain.start(1, 5);
        assert_eq!(close_chain(&chain), None);
        assert!(try_upload(&chain, 1, 5, false));
        assert_eq!([close_chain(&chain), close_chain(&chain)], [Some(1), None]);
    }

    #[test]
    fn disabled_chain_posts_nothing() {
        let chain = UploadChain::default();
        chain.disable();
        assert!(!try_upload(&chain, 1, 0, true));
    }
}
