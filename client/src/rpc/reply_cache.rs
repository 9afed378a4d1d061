//! The replies to calls of class `cached`.

use std::num::NonZeroUsize;

use lru::LruCache;
use outboard_calls::{Frame, Function, Status, Stream};
use outboard_session::Reply;
use parking_lot::RwLock;
use rustc_hash::{FxBuildHasher, FxHashMap};

use crate::error::CudaResult;

/// Bounds the memory used by an application whose queries all differ.
const MAX_REPLIES_PER_SCOPE: NonZeroUsize = NonZeroUsize::new(1 << 14).unwrap();

/// The object that a reply describes. Replies are invalidated by scope.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum CacheScope {
    Global,
    Function(Function),
    Stream(Stream),
    /// Which streams are being captured, and into which graphs.
    Captures,
    /// The allocation with this start address in the worker.
    Memory(usize),
}

/// Counts invalidations, so that a reply that was in flight during one is not cached.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CacheEpoch(u64);

pub enum CacheLookup {
    /// The cached outputs were delivered, and this is the call's result.
    Hit(CudaResult),
    /// The epoch to pass to [`ReplyCache::insert`].
    Miss(CacheEpoch),
}

#[derive(Default)]
struct CacheTable {
    scopes: FxHashMap<CacheScope, LruCache<Box<[u8]>, Reply, FxBuildHasher>>,
    epoch: CacheEpoch,
}

/// Lookups take only the read lock, so a full scope evicts in insertion order.
#[derive(Default)]
pub struct ReplyCache(RwLock<CacheTable>);

impl ReplyCache {
    #[inline]
    pub fn lookup(&self, scope: CacheScope, frame: &mut Frame) -> CacheLookup {
        let table = self.0.read();
        match table.scopes.get(&scope).and_then(|replies| replies.peek(frame.cache_key())) {
            Some(reply) => CacheLookup::Hit(frame.unpack(reply.status, &reply.results)),
            None => CacheLookup::Miss(table.epoch),
        }
    }

    /// Caches `reply` to the request in `frame`, unless anything was invalidated since `epoch`.
    pub fn insert(&self, scope: CacheScope, frame: &mut Frame, reply: Reply, epoch: CacheEpoch) {
        let mut table = self.0.write();
        // Other errors depend on more than the arguments.
        if table.epoch == epoch && [Status::SUCCESS, Status::INVALID_VALUE].contains(&reply.status) {
            let replies = table.scopes.entry(scope).or_insert_with(|| {
                // `with_hasher` would preallocate the full capacity for every scope.
                let mut replies = LruCache::unbounded_with_hasher(FxBuildHasher);
                replies.resize(MAX_REPLIES_PER_SCOPE);
                replies
            });
            replies.put(frame.cache_key().into(), reply);
        }
    }

    pub fn invalidate(&self, scope: CacheScope) {
        let mut table = self.0.write();
        table.epoch.0 += 1;
        table.scopes.remove(&scope);
    }

    pub fn invalidate_if(&self, should_invalidate: impl Fn(&CacheScope) -> bool) {
        let mut table = self.0.write();
        table.epoch.0 += 1;
        table.scopes.retain(|scope, _| !should_invalidate(scope));
    }

    pub fn clear(&self) {
        self.invalidate_if(|_| true);
    }
}

#[cfg(test)]
mod tests {
    use outboard_calls::{table::cuDeviceTotalMem_v2, types::Device};

    use super::*;

    const SCOPE: CacheScope = CacheScope::Memory(0x1000);

    /// Queries the memory size of `device`. On a miss, `fetch` gives the status and the reply is 42. Returns the value
    /// on a hit.
    fn query_total_memory(cache: &ReplyCache, device: Device, fetch: impl FnOnce() -> Status) -> Option<usize> {
        let (mut frame, mut bytes) = (Frame::default(), 0);
        // SAFETY: `bytes` outlives the frame's use.
        unsafe { frame.start(cuDeviceTotalMem_v2 { bytes: (&mut bytes).into(), device }) }.unwrap();
        let CacheLookup::Miss(epoch) = cache.lookup(SCOPE, &mut frame) else { return Some(bytes) };
        let reply = Reply { status: fetch(), is_unsupported: false, results: 42usize.to_le_bytes().into() };
        cache.insert(SCOPE, &mut frame, reply, epoch);
        None
    }

    #[test]
    fn reply_is_keyed_by_arguments() {
        let cache = ReplyCache::default();
        assert_eq!(
            [0, 0, 1].map(|device| query_total_memory(&cache, device, || Status::SUCCESS)),
            [None, Some(42), None]
        );
    }

    #[test]
    fn invalidation_is_limited_to_its_scope() {
        let cache = ReplyCache::default();
        query_total_memory(&cache, 0, || Status::SUCCESS);
        for (scope, expected) in [(CacheScope::Global, Some(42)), (SCOPE, None)] {
            cache.invalidate(scope);
            assert_eq!(query_total_memory(&cache, 0, || Status::SUCCESS), expected);
        }
    }

    #[test]
    fn reply_in_flight_during_invalidation_is_dropped() {
        let cache = ReplyCache::default();
        query_total_memory(&cache, 0, || {
            cache.invalidate(SCOPE);
            Status::SUCCESS
        });
        assert_eq!(query_total_memory(&cache, 0, || Status::SUCCESS), None);
    }

    #[test]
    fn transient_error_is_not_cached() {
        let cache = ReplyCache::default();
        assert_eq!([(); 2].map(|()| query_total_memory(&cache, 0, || Status::OUT_OF_MEMORY)), [None, None]);
    }
}
