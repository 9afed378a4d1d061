//! A modelled adapter: its settings, and the timing of its requests.

use std::{
    io,
    path::PathBuf,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use crate::{clock::read_clock, regions::RegionTable};

/// A request of at most one packet is interleaved with another connection's packets, instead of queuing behind them.
const MTU_BYTES: usize = 4096;

#[derive(Clone, Copy, Default, PartialEq)]
#[repr(C)]
pub struct TimingModel {
    round_trip_nanoseconds: u64,
    /// The bandwidth of writes and of reads. Zero means unlimited.
    bytes_per_microsecond: [u64; 2],
}

/// Returns the value of the environment variable `name`, multiplied by 1000.
fn read_thousandths(name: &str) -> io::Result<Option<u64>> {
    let Some(text) = std::env::var_os(name) else { return Ok(None) };
    match text.to_str().and_then(|text| text.parse::<f64>().ok()) {
        #[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "the range has been checked")]
        Some(value @ 0.0..=1e6) => Ok(Some((value * 1000.0).round() as u64)),
        _ => {
            eprintln!("modelled fabric: {name} must be a number from 0 to 1000000, not {text:?}");
            Err(io::ErrorKind::InvalidInput.into())
        }
    }
}

pub struct Adapter {
    /// A worker does not get its client's variables, so a side without a model adopts its peer's.
    pub model: OnceLock<TimingModel>,
    /// Every request fails while this file exists.
    outage_file: Option<PathBuf>,
    pub regions: Arc<RegionTable>,
    transmit_busy_until: AtomicU64,
    receive_busy_until: AtomicU64,
}

impl Adapter {
    pub fn from_env() -> io::Result<Self> {
        let write_rate = read_thousandths("FABRIC_GB_PER_S")?.unwrap_or(0);
        let model = TimingModel {
            round_trip_nanoseconds: read_thousandths("FABRIC_ROUND_TRIP_US")?.unwrap_or(0),
            bytes_per_microsecond: [write_rate, read_thousandths("FABRIC_READ_GB_PER_S")?.unwrap_or(write_rate)],
        };
        let max_locked_bytes = read_thousandths("FABRIC_LOCKED_MIB")?.map(|limit| (limit << 20) / 1000);
        Ok(Self {
            model: if model == TimingModel::default() { OnceLock::new() } else { model.into() },
            outage_file: std::env::var_os("FABRIC_OUTAGE_FILE").map(PathBuf::from),
            regions: Arc::new(RegionTable::new(max_locked_bytes)),
            transmit_busy_until: 0.into(),
            receive_busy_until: 0.into(),
        })
    }

    pub fn has_outage(&self) -> bool {
        self.outage_file.as_ref().is_some_and(|file| file.exists())
    }

    /// For a request of `len` bytes posted now, returns when its data arrives and when its completion is due.
    pub fn schedule_request(&self, is_read: bool, len: usize) -> (u64, u64) {
        let model = self.model.get().copied().unwrap_or_default();
        let latency = model.round_trip_nanoseconds / 2;
        let duration = (len as u64 * 1000).checked_div(model.bytes_per_microsecond[usize::from(is_read)]).unwrap_or(0);
        let (port, earliest_start) = if is_read {
            (&self.receive_busy_until, read_clock() + latency)
        } else {
            (&self.transmit_busy_until, read_clock())
        };
        let reserve_port = |busy_until: u64| Some(busy_until.max(earliest_start) + duration);
        let busy_until = port.fetch_update(Relaxed, Relaxed, reserve_port).unwrap_or(0);
        let start = if len > MTU_BYTES { busy_until.max(earliest_start) } else { earliest_start };
        let arrival = start + duration + latency;
        (arrival, if is_read { arrival } else { arrival + latency })
    }
}
