//! Stream-ordered frees that the client withholds, so that an equal allocation on the same stream needs no round trip.
//!
//! Only a blocking call can observe a pool, so each one is preceded by all withheld frees.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use outboard_calls::{
    types::{Address, Context, Handle},
    wire::RequestHeader,
};
use parking_lot::Mutex;

use crate::error::CudaResult;

/// Keeps the search for a block short.
const MAX_BLOCK_COUNT: usize = 32;

pub struct FreedBlock {
    pub address: Address,
    pub len: usize,
    pub pool: Handle,
    /// The header of the withheld request.
    pub header: RequestHeader,
}

#[derive(Default)]
pub struct FreedBlocks {
    blocks: Mutex<Vec<FreedBlock>>,
    /// `false` only if `blocks` is empty. It can be read without the lock.
    may_have_any: AtomicBool,
}

impl FreedBlocks {
    /// Returns `false` if too many blocks are withheld already.
    pub fn try_insert(&self, block: FreedBlock) -> bool {
        let mut blocks = self.blocks.lock();
        let has_capacity = blocks.len() < MAX_BLOCK_COUNT;
        blocks.extend(has_capacity.then_some(block));
        self.may_have_any.store(true, SeqCst);
        has_capacity
    }

    /// Removes a block of `len` bytes from `pool` that was freed on `stream` in `context`, and returns its address.
    pub fn take(&self, context: Context, stream: usize, pool: Handle, len: usize) -> Option<Address> {
        let mut blocks = self.blocks.lock();
        let get_key = |block: &FreedBlock| (block.header.context, block.header.stream, block.pool, block.len);
        let index = blocks.iter().rposition(|block| get_key(block) == (context, stream, pool, len))?;
        Some(blocks.remove(index).address)
    }

    /// Removes every block, and passes it to `post_free`. That runs under the lock, so that no other thread's blocking
    /// request overtakes it, and must not wait for a reply.
    #[inline]
    pub fn release_all(&self, post_free: impl FnMut(FreedBlock) -> CudaResult) -> CudaResult {
        if !self.may_have_any.load(SeqCst) {
            return Ok(());
        }
        let mut blocks = self.blocks.lock();
        let result = blocks.drain(..).try_for_each(post_free);
        self.may_have_any.store(false, SeqCst);
        result
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create_block(address: Address) -> FreedBlock {
        FreedBlock {
            address,
            len: 64,
            pool: 3,
            header: RequestHeader { context: 1, stream: 2, ..RequestHeader::default() },
        }
    }

    #[test]
    fn only_an_equal_allocation_reuses_a_block() {
        let freed = FreedBlocks::default();
        assert!(freed.try_insert(create_block(0x100)));
        let keys = [(9, 2, 3, 64), (1, 9, 3, 64), (1, 2, 9, 64), (1, 2, 3, 32), (1, 2, 3, 64), (1, 2, 3, 64)];
        let addresses = keys.map(|(context, stream, pool, len)| freed.take(context, stream, pool, len));
        assert_eq!(addresses, [None, None, None, None, Some(0x100), None]);
    }

    #[test]
    fn each_accepted_block_is_released_once() {
        let (freed, mut released) = (FreedBlocks::default(), Vec::new());
        let accepted: Vec<_> =
            (0..2 * MAX_BLOCK_COUNT).filter(|&address| freed.try_insert(create_block(address))).collect();
        for _ in 0..2 {
            let record = |block: FreedBlock| {
                released.push(block.address);
                Ok(())
            };
            freed.release_all(record).unwrap();
        }
        assert_eq!((accepted.len(), released), (MAX_BLOCK_COUNT, accepted));
    }
}
