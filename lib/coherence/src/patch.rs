//! Byte-exact changes to 64-byte lines, and the order in which to apply them.

use std::{
    arch::x86_64::{_mm_cmpeq_epi8, _mm_loadu_si128, _mm_movemask_epi8},
    cmp::Reverse,
    ops::Range,
    sync::atomic::{
        AtomicU64,
        Ordering::{Relaxed, Release},
    },
};

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

pub const LINE_BYTES: usize = 64;
pub type Line = [u64; LINE_BYTES / 8];

/// New contents for some bytes of one aligned line.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Patch {
    /// The line's address in the worker.
    pub address: usize,
    /// One bit for each byte to write.
    pub mask: u64,
    pub words: Line,
}

impl Patch {
    pub fn range(&self) -> Range<usize> {
        self.address..self.address + LINE_BYTES
    }

    /// The address of the first byte to write.
    pub fn first_byte(&self) -> usize {
        self.address + self.mask.trailing_zeros() as usize
    }
}

/// Whether at most one atomic store applies `patches`.
pub fn is_single_store(patches: &[Patch]) -> bool {
    match patches {
        [Patch { mask, .. }] => mask.unbounded_shr(mask.trailing_zeros() / 8 * 8) <= 0xff,
        _ => patches.is_empty(),
    }
}

/// Returns the bits of the line at `line_address` whose bytes lie in `range`.
pub fn mask_range(line_address: usize, range: &Range<usize>) -> u64 {
    let from =
        |address: usize| u64::MAX.unbounded_shl(u32::try_from(address.saturating_sub(line_address)).unwrap_or(64));
    from(range.start) & !from(range.end)
}

/// Returns one bit for each byte in which `left` and `right` differ.
pub fn diff_lines(left: &Line, right: &Line) -> u64 {
    !(0..4).fold(0, |mask, index| {
        // SAFETY: SSE2 is part of x86-64, and each load covers two words of a line.
        let equal = unsafe {
            let load = |line: &Line| _mm_loadu_si128(line[2 * index..].as_ptr().cast());
            _mm_movemask_epi8(_mm_cmpeq_epi8(load(left), load(right)))
        };
        mask | u64::from(equal.cast_unsigned()) << (16 * index)
    })
}

/// Widens each of the low 8 bits to a byte.
fn widen_mask(bits: u64) -> u64 {
    let spread = ((bits & 0xff) * 0x0101_0101_0101_0101) & 0x8040_2010_0804_0201;
    ((spread + 0x7f7f_7f7f_7f7f_7f7f) >> 7 & 0x0101_0101_0101_0101) * 0xff
}

/// Replaces the bytes of `target` that `mask` selects.
pub fn merge_line(target: &mut Line, mask: u64, words: &Line) {
    for (index, (target, word)) in target.iter_mut().zip(words).enumerate() {
        let selected = widen_mask(mask >> (8 * index));
        *target = *target & !selected | word & selected;
    }
}

/// Reads a line that others may be writing. No word is torn.
///
/// # Safety
/// The line at `address` is readable.
pub unsafe fn load_line(address: usize) -> Line {
    // SAFETY: guaranteed by the caller.
    std::array::from_fn(|index| unsafe { (address as *const u64).add(index).read_volatile() })
}

/// Writes the bytes that `mask` selects. No word is torn, and concurrent writes to other bytes survive.
///
/// # Safety
/// The line at `address` is writable.
pub unsafe fn store_line(address: usize, mask: u64, words: &Line) {
    for (index, &word) in words.iter().enumerate() {
        // SAFETY: guaranteed by the caller.
        let target = unsafe { AtomicU64::from_ptr((address as *mut u64).add(index)) };
        match widen_mask(mask >> (8 * index)) {
            0 => {}
            u64::MAX => target.store(word, Release),
            selected => _ = target.update(Release, Relaxed, |old| old & !selected | word & selected),
        }
    }
}

/// The bytes of one line that differ from its shadow copy.
#[derive(Clone, Copy)]
pub struct Change {
    /// The start of the block. Small blocks can share a line.
    pub block: usize,
    pub address: usize,
    pub mask: u64,
    /// The part of `mask` in words that hold a 32-bit integer which has increased by a small amount.
    pub counter_mask: u64,
}

impl Change {
    pub fn new(block: usize, address: usize, mask: u64, old: &Line, new: &Line) -> Self {
        const MAX_INCREMENT: u32 = 1 << 16;
        let [old, new]: [&[u32; 16]; 2] = [zerocopy::transmute_ref!(old), zerocopy::transmute_ref!(new)];
        let is_counter = |index: &usize| (1..=MAX_INCREMENT).contains(&new[*index].wrapping_sub(old[*index]));
        let counters = (0..16).filter(is_counter).fold(0, |counters, index| counters | 0xff << (index / 2 * 8));
        Self { block, address, mask, counter_mask: mask & counters }
    }

    fn is_small(&self) -> bool {
        self.mask.count_ones() <= 8
    }

    /// Whether the change is probably a flag that announces other data.
    pub fn is_probable_flag(&self) -> bool {
        self.is_small() && self.counter_mask == self.mask
    }
}

/// Sorts `changes` by address, and combines those to one line. Applying them separately could tear a word.
pub fn combine_changes(changes: &mut Vec<Change>) {
    changes.sort_by_key(|change| (change.block, change.address));
    changes.dedup_by(|next, kept| {
        let is_same_line = (next.block, next.address) == (kept.block, kept.address);
        if is_same_line {
            let counter_words = (0..64)
                .step_by(8)
                .map(|bit| 0xff << bit)
                .filter(|word| word & (kept.counter_mask | next.counter_mask) != 0);
            kept.mask |= next.mask;
            kept.counter_mask = kept.mask & counter_words.sum::<u64>();
        }
        is_same_line
    });
}

/// Orders `changes` so that probable flags follow the data that they announce.
///
/// Nothing records which of two writes came first, which matters if a reader cannot be stopped while they are applied.
/// So the interior of each run of changed lines goes first, then its ends, then small changes, and counters last. Among
/// equals the lowest address goes last, because a header precedes its payload.
pub fn order_for_delivery(changes: &[Change]) -> Vec<Change> {
    let (mut ordered, mut deferred) = (Vec::with_capacity(changes.len()), Vec::new());
    for run in changes.chunk_by(|previous, next| previous.address + LINE_BYTES == next.address) {
        // Counters that are a minority are probably the headers of several messages, and otherwise bulk data.
        let count_bytes = |get_mask: fn(&Change) -> u64| {
            run.iter().map(|change| get_mask(change).count_ones() as usize).sum::<usize>()
        };
        let has_headers = 2 * count_bytes(|change| change.counter_mask) <= count_bytes(|change| change.mask);
        for (index, change) in run.iter().enumerate() {
            let is_interior = !change.is_small() && index != 0 && index != run.len() - 1;
            if is_interior && (!has_headers || change.counter_mask == 0) {
                ordered.push(*change);
                continue;
            }
            let rank = u8::from(change.is_small());
            let parts = [(rank, change.mask & !change.counter_mask), (rank + 2, change.counter_mask)];
            deferred.extend(
                parts.into_iter().filter(|part| part.1 != 0).map(|(rank, mask)| (rank, Change { mask, ..*change })),
            );
        }
    }
    deferred.sort_by_key(|(rank, change)| (*rank, Reverse(change.address)));
    ordered.extend(deferred.into_iter().map(|(_, change)| change));
    ordered
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn line_operations_match_bytewise_model() {
        #[repr(align(64))]
        struct Aligned(Line);
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let [old, new]: [Line; 2] = [(); 2].map(|()| std::array::from_fn(|_| rng.u64(..) & 0x8101_0101_0101_0181));
            let mask = rng.u64(..) | rng.u64(..);
            let differing = (0..64).filter(|&byte| old.as_bytes()[byte] != new.as_bytes()[byte]);
            assert_eq!(diff_lines(&old, &new), differing.map(|byte| 1 << byte).sum::<u64>());

            let expected: Vec<_> =
                (0..64).map(|byte| [&old, &new][usize::from(mask >> byte & 1 == 1)].as_bytes()[byte]).collect();
            let (mut merged, mut stored) = (old, Aligned(old));
            merge_line(&mut merged, mask, &new);
            // SAFETY: the line is a local.
            unsafe { store_line(&raw mut stored.0 as usize, mask, &new) };
            assert_eq!((merged.as_bytes(), stored.0.as_bytes()), (&expected[..], &expected[..]));
        }
    }

    #[test]
    fn header_flag_is_delivered_after_payload() {
        let payload = [0x1234_5678_9abc_def0; 8];
        let mut header = payload;
        header[0] = 0x1234_5678_0000_0001;
        let change =
            |index: usize, new: &Line| Change::new(0, index * LINE_BYTES, diff_lines(&[0; 8], new), &[0; 8], new);
        let ordered = order_for_delivery(&[change(0, &header), change(1, &payload), change(2, &payload)]);
        let last = ordered.last().unwrap();
        assert_eq!((last.address, last.mask), (0, 0b1111_0001));
    }

    #[test]
    fn flags_between_messages_are_delivered_last() {
        let payload = [0x1234_5678_9abc_def0; 8];
        let mut header = payload;
        header[0] = 1;
        let change = |index: usize| {
            let new = if index % 4 == 1 { &header } else { &payload };
            Change::new(0, index * LINE_BYTES, diff_lines(&[0; 8], new), &[0; 8], new)
        };
        let ordered = order_for_delivery(&(0..12).map(change).collect::<Vec<_>>());
        let last: Vec<_> = ordered[12..].iter().map(|change| (change.address / LINE_BYTES, change.mask)).collect();
        assert_eq!(last, [(9, 1), (5, 1), (1, 1)]);
    }
}
