//! Requested and available devices.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::format::{ByteSize, is_default};

/// The kind and size of one leased device.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum DeviceRequest {
    Whole,
    /// `memory` bytes of a GPU. The server may grant a MIG instance of at least that size instead.
    Share {
        memory: u64,
    },
    Mig {
        profile: String,
    },
}

impl DeviceRequest {
    /// Requests a MIG instance if `profile` is set, otherwise a share if `memory` is set, otherwise a whole GPU.
    pub fn new(memory: Option<u64>, profile: Option<impl ToString>) -> Self {
        match (memory, profile) {
            (_, Some(profile)) => Self::Mig { profile: profile.to_string() },
            (Some(memory), None) => Self::Share { memory },
            (None, None) => Self::Whole,
        }
    }

    pub fn kind_name(&self) -> &'static str {
        match self {
            Self::Whole => "whole",
            Self::Share { .. } => "share",
            Self::Mig { .. } => "mig",
        }
    }

    /// Whether `gpu` is of a kind that can serve this request.
    pub fn accepts(&self, gpu: &Gpu) -> bool {
        match (self, &gpu.mig) {
            (&Self::Share { memory }, _) => memory <= gpu.memory,
            (Self::Whole, None) => true,
            (Self::Mig { profile }, Some(gpu_profile)) => profile == gpu_profile,
            _ => false,
        }
    }

    /// Returns the kind of lease that this request becomes on `gpu`, and the bytes that the lease reserves.
    pub fn resolve_on(&self, gpu: &Gpu) -> (Self, u64) {
        match (self, &gpu.mig) {
            (_, Some(profile)) => (Self::Mig { profile: profile.clone() }, gpu.memory),
            (&Self::Share { memory }, None) => (self.clone(), memory),
            _ => (Self::Whole, gpu.memory),
        }
    }
}

impl fmt::Display for DeviceRequest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Whole => f.write_str("whole GPU"),
            Self::Share { memory } => write!(f, "share of {}", ByteSize(*memory)),
            Self::Mig { profile } => write!(f, "MIG {profile}"),
        }
    }
}

/// The state of a GPU or a MIG instance. Sizes are in bytes.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Gpu {
    pub uuid: String,
    pub name: String,
    /// The profile of a MIG instance.
    pub mig: Option<String>,
    pub memory: u64,
    /// The memory that leases reserve. Swappable shares reserve only enough to run one holder at a time.
    pub leased: u64,
    /// The memory that programs without a lease have allocated.
    pub unleased: u64,
    /// The part of `leased` that VMs hold, and that is therefore not expected to become free.
    #[serde(default, skip_serializing_if = "is_default")]
    pub vm_leased: u64,
    /// The memory that is held back for requests that have waited longer than the caller's.
    #[serde(default, skip_serializing_if = "is_default")]
    pub reserved: u64,
    /// The amount by which the sum of all leases exceeds `leased`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub oversubscribed: u64,
    /// The memory that one more holder can lease as swappable shares.
    #[serde(default, skip_serializing_if = "is_default")]
    pub swappable: u64,
    /// Why the device accepts no new leases.
    #[serde(rename = "closed")]
    pub unavailable_reason: Option<String>,
    /// The percentage of time in which kernels ran, if the driver reports it.
    pub utilization: Option<u32>,
}

impl Gpu {
    /// The memory that can be leased. A MIG instance is leased only as a whole.
    pub fn free_bytes(&self) -> u64 {
        let unused_bytes =
            [self.leased, self.unleased, self.reserved].into_iter().fold(self.memory, u64::saturating_sub);
        let is_busy_instance = self.mig.is_some() && unused_bytes < self.memory;
        if self.unavailable_reason.is_some() || is_busy_instance { 0 } else { unused_bytes }
    }

    /// Returns a copy whose free memory is what swappable shares can take, without the sum of all leases exceeding
    /// `max_ratio` times the device's memory.
    pub fn to_swappable(&self, max_ratio: u64) -> Self {
        let total_bytes = self.leased.saturating_add(self.oversubscribed);
        let unswapped_bytes = self.free_bytes().saturating_sub(self.oversubscribed);
        // A queued request waits for the device to become emptier.
        let swappable_bytes = if self.reserved > 0 { 0 } else { self.swappable };
        let free_bytes = swappable_bytes.min(self.memory.saturating_mul(max_ratio).saturating_sub(total_bytes));
        Self {
            leased: self.memory.saturating_sub(free_bytes.max(unswapped_bytes)),
            unleased: 0,
            reserved: 0,
            ..self.clone()
        }
    }

    /// Whether all of its memory can be leased.
    pub fn is_free(&self) -> bool {
        self.free_bytes() == self.memory
    }
}
