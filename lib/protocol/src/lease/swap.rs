//! The state of a swappable lease.

use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SwapState {
    #[default]
    Resident,
    /// It is being paused or moved to host memory.
    Evicting,
    /// Its next call swaps it in.
    Swapped,
    /// A call waits for GPU memory.
    Waiting,
    /// It stays swapped until it is resumed.
    Suspended,
}

impl SwapState {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Resident => "resident",
            Self::Evicting => "evicting",
            Self::Swapped => "swapped",
            Self::Waiting => "waiting",
            Self::Suspended => "suspended",
        }
    }
}

/// Why a lease could not be swapped out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[repr(u32)]
pub enum SwapBlocker {
    Work = 1,
    Capture = 2,
    HostMemory = 3,
    Driver = 4,
    Timeout = 5,
}

impl SwapBlocker {
    pub const ALL: [Self; 5] = [Self::Work, Self::Capture, Self::HostMemory, Self::Driver, Self::Timeout];
}

impl fmt::Display for SwapBlocker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Work => "a kernel or call has not finished",
            Self::Capture => "a graph is being captured",
            Self::HostMemory => "the server cannot pin enough host memory",
            Self::Driver => "the driver has returned an error",
            Self::Timeout => "a worker does not respond",
        })
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SwapStatus {
    pub state: SwapState,
    /// The bytes that are in host memory.
    pub swapped: u64,
    /// Why the last attempt to swap the lease out failed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub blocker: Option<SwapBlocker>,
    #[serde(rename = "wakes")]
    pub wake_count: u32,
    /// The total time from a call to the end of its swap-in, including the wait for memory.
    #[serde(rename = "wake_ms")]
    pub wake_millis: u64,
    #[serde(rename = "last_wake_ms")]
    pub last_wake_millis: u32,
}
