//! CUPTI's activity records, as a worker sends them to its client: each is its length as 8 bytes, then its bytes.
//!
//! Records keep the layout of the program's own CUPTI, which only ever appends fields to them. The offsets here are
//! those of `cupti_activity.h`.

use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::types::{Context, Handle};

/// The values of `CUpti_ActivityKind`.
pub mod kind {
    pub const MEMCPY: u32 = 1;
    pub const MEMSET: u32 = 2;
    pub const KERNEL: u32 = 3;
    pub const DRIVER: u32 = 4;
    pub const RUNTIME: u32 = 5;
    pub const CONCURRENT_KERNEL: u32 = 10;
    pub const OVERHEAD: u32 = 17;
    pub const PEER_MEMCPY: u32 = 22;
    pub const CUDA_EVENT: u32 = 36;
    pub const SYNCHRONIZATION: u32 = 38;
    pub const EXTERNAL_CORRELATION: u32 = 39;
    pub const GRAPH_TRACE: u32 = 51;
}

/// The values of `CUpti_CallbackDomain`.
pub mod domain {
    pub const DRIVER_API: u32 = 1;
    pub const RUNTIME_API: u32 = 2;
    pub const RESOURCE: u32 = 3;
}

/// Every callback ID is below this.
pub const CALLBACK_ID_LIMIT: u32 = 1024;

/// The offsets of the fields whose values differ between a worker and its client. An older CUPTI may lack some.
#[derive(Clone, Copy)]
pub struct RecordLayout {
    /// The start and the end come first.
    pub timestamps: &'static [usize],
    pub correlation_id: usize,
    pub devices: &'static [usize],
    pub contexts: &'static [usize],
    pub kernel_name: Option<usize>,
    /// Other addresses in the worker.
    pub pointers: &'static [usize],
}

/// Returns the layout of a kind of record that a worker can produce.
pub fn find_layout(record_kind: u32) -> Option<RecordLayout> {
    let build_layout = |timestamps, correlation_id, devices, contexts| RecordLayout {
        timestamps,
        correlation_id,
        devices,
        contexts,
        kernel_name: None,
        pointers: &[],
    };
    Some(match record_kind {
        kind::KERNEL | kind::CONCURRENT_KERNEL => RecordLayout {
            kernel_name: Some(104),
            pointers: &[160],
            ..build_layout(&[16, 24, 32, 120, 128], 92, &[40], &[44])
        },
        kind::MEMCPY | kind::MEMSET => build_layout(&[16, 24], 44, &[32], &[36]),
        kind::PEER_MEMCPY => build_layout(&[16, 24], 60, &[32, 44, 52], &[36, 48, 56]),
        kind::CUDA_EVENT => build_layout(&[40], 4, &[24], &[8]),
        kind::SYNCHRONIZATION => build_layout(&[8, 16], 24, &[], &[28]),
        kind::GRAPH_TRACE => build_layout(&[8, 16], 4, &[24], &[32]),
        _ => return None,
    })
}

pub struct Record<'a>(pub &'a mut [u8]);

impl Record<'_> {
    pub fn kind(&self) -> u32 {
        self.get(0)
    }

    /// Returns the field at `offset`, or zero if the record ends before it.
    pub fn get<T: FromBytes>(&self, offset: usize) -> T {
        T::read_from_prefix(self.0.get(offset..).unwrap_or_default())
            .map_or_else(|_| T::new_zeroed(), |(value, _)| value)
    }

    /// Replaces the field at `offset` with the result of `convert`, unless the record ends before it.
    pub fn update<T: FromBytes + IntoBytes + Immutable>(&mut self, offset: usize, convert: impl FnOnce(T) -> T) {
        let value = convert(self.get(offset));
        let _ = value.write_to_prefix(self.0.get_mut(offset..).unwrap_or_default());
    }

    /// Converts each timestamp that is set.
    pub fn convert_timestamps(&mut self, convert: impl Fn(u64) -> u64) {
        let offsets = match self.kind() {
            kind::DRIVER | kind::RUNTIME => &[8, 16],
            other => find_layout(other).map_or(&[][..], |layout| layout.timestamps),
        };
        for &offset in offsets {
            self.update(offset, |timestamp| if timestamp == 0 { 0 } else { convert(timestamp) });
        }
    }
}

/// Appends `record` to the encoded `records`, and returns the copy.
pub fn append_record<'a>(records: &'a mut Vec<u8>, record: &[u8]) -> Record<'a> {
    records.extend(record.len().to_le_bytes());
    let start = records.len();
    records.extend_from_slice(record);
    Record(&mut records[start..])
}

/// Iterates over encoded `records`, up to the first one that is truncated.
pub fn iter_records(mut records: &mut [u8]) -> impl Iterator<Item = Record<'_>> {
    std::iter::from_fn(move || {
        let len = usize::read_from_bytes(records.split_off_mut(..size_of::<usize>())?).ok()?;
        records.split_off_mut(..len).map(Record)
    })
}

/// A resource callback about a graph, as the worker's CUPTI made it.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct GraphEvent {
    pub callback_id: u32,
    pub context: Context,
    /// The `CUpti_GraphData`.
    pub data: [Handle; 7],
    /// CUPTI's ID of each handle in `data`. The driver may have destroyed the object before the client asks.
    pub ids: [u64; 7],
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn truncated_records_are_a_prefix() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..500 {
            let expected: Vec<Vec<u8>> = (0..rng.usize(..5)).map(|_| vec![rng.u8(..); rng.usize(..200)]).collect();
            let mut encoded = Vec::new();
            expected.iter().for_each(|record| _ = append_record(&mut encoded, record));
            let decode = |bytes: &mut [u8]| iter_records(bytes).map(|record| record.0.to_vec()).collect::<Vec<_>>();
            assert_eq!(decode(&mut encoded), expected);
            let len = rng.usize(..=encoded.len());
            assert!(expected.starts_with(&decode(&mut encoded[..len])));
        }
    }

    #[test]
    fn unset_and_missing_timestamps_are_not_converted() {
        let mut words = [kind::KERNEL.into(), 0, 5, 7, 0u64];
        Record(words.as_mut_bytes()).convert_timestamps(|timestamp| timestamp + 100);
        assert_eq!(words[2..], [105, 107, 0]);
    }
}
