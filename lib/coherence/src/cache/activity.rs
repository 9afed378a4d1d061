//! Tracks whether the GPU can be running work of this process. While it cannot, nothing has to be watched.

use std::sync::atomic::{
    AtomicU64, AtomicUsize,
    Ordering::{Relaxed, SeqCst},
};

const NONE: usize = usize::MAX;
const SEVERAL: usize = usize::MAX - 1;

/// The work that a request queues, or waits for.
#[derive(Clone, Copy, Debug)]
pub struct Scope {
    pub context: usize,
    /// `None` stands for all streams of the context.
    pub stream: Option<usize>,
}

/// Taken before a synchronization is sent. It shows afterwards whether any work was submitted concurrently.
#[derive(Clone, Copy, Debug)]
pub struct Checkpoint(Option<u64>);

impl Checkpoint {
    /// How many submissions preceded it, or `None` if one was in progress.
    pub fn submission_count(self) -> Option<u64> {
        self.0
    }
}

/// The one value that has been recorded since the GPU was last idle, or `NONE` or `SEVERAL`.
struct SoleValue(AtomicUsize);

impl SoleValue {
    #[inline]
    fn record(&self, value: usize) {
        let current = self.0.load(Relaxed);
        if current != value
            && current != SEVERAL
            && self.0.compare_exchange(NONE, value, SeqCst, SeqCst).is_err_and(|other| other != value)
        {
            self.0.store(SEVERAL, SeqCst);
        }
    }

    fn is_at_most(&self, value: usize) -> bool {
        [NONE, value].contains(&self.0.load(SeqCst))
    }
}

pub struct Activity {
    started_count: AtomicU64,
    finished_count: AtomicU64,
    context: SoleValue,
    stream: SoleValue,
}

impl Default for Activity {
    fn default() -> Self {
        Self {
            started_count: 0.into(),
            finished_count: 0.into(),
            context: SoleValue(NONE.into()),
            stream: SoleValue(NONE.into()),
        }
    }
}

impl Activity {
    /// Starts a submission. The checkpoint serves a request that also waits for its own work.
    #[inline]
    pub fn start_submission(&self) -> Checkpoint {
        let earlier_count = self.started_count.fetch_add(1, SeqCst);
        Checkpoint((self.finished_count.load(SeqCst) == earlier_count).then_some(earlier_count + 1))
    }

    /// Ends a submission, once its request is ordered before every later one.
    #[inline]
    pub fn finish_submission(&self, scope: Scope) {
        self.context.record(scope.context);
        self.stream.record(scope.stream.unwrap_or(SEVERAL));
        self.finished_count.fetch_add(1, SeqCst);
    }

    pub fn submission_count(&self) -> u64 {
        self.started_count.load(SeqCst)
    }

    pub fn take_checkpoint(&self) -> Checkpoint {
        let finished_count = self.finished_count.load(SeqCst);
        Checkpoint((self.started_count.load(SeqCst) == finished_count).then_some(finished_count))
    }

    /// Whether a completed wait for `scope`, sent after `checkpoint`, covered all work that was ever submitted.
    pub fn is_covered(&self, checkpoint: Checkpoint, scope: Scope) -> bool {
        checkpoint.0 == Some(self.started_count.load(SeqCst))
            && self.context.is_at_most(scope.context)
            && scope.stream.is_none_or(|stream| self.stream.is_at_most(stream))
    }

    /// No submission may finish concurrently.
    pub fn reset(&self) {
        self.context.0.store(NONE, Relaxed);
        self.stream.0.store(NONE, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn scope(context: usize, stream: Option<usize>) -> Scope {
        Scope { context, stream }
    }

    fn submit(scopes: &[Scope]) -> Activity {
        let activity = Activity::default();
        for &scope in scopes {
            activity.start_submission();
            activity.finish_submission(scope);
        }
        activity
    }

    #[test]
    fn stream_wait_covers_only_its_stream() {
        let activity = submit(&[scope(1, Some(7)), scope(1, Some(7))]);
        assert!(activity.is_covered(activity.take_checkpoint(), scope(1, Some(7))));
        assert!(!activity.is_covered(activity.take_checkpoint(), scope(1, Some(8))));
    }

    #[test]
    fn context_wait_covers_only_its_context() {
        let activity = submit(&[scope(1, Some(7)), scope(1, Some(8))]);
        assert!(!activity.is_covered(activity.take_checkpoint(), scope(1, Some(8))));
        assert!(activity.is_covered(activity.take_checkpoint(), scope(1, None)));
        assert!(!activity.is_covered(activity.take_checkpoint(), scope(2, None)));
    }

    #[test]
    fn concurrent_submission_is_not_covered() {
        let activity = Activity::default();
        let before = activity.take_checkpoint();
        activity.start_submission();
        let during = activity.take_checkpoint();
        activity.finish_submission(scope(1, Some(7)));
        assert!(!activity.is_covered(before, scope(1, None)) && !activity.is_covered(during, scope(1, None)));
    }
}
