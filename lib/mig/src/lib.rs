//! Reconciles MIG layouts through NVML.
//!
//! [`read_gpu`] reads the observed state, [`plan_layout`] compares it with the desired profiles as a pure function, and
//! [`reconcile_layouts`] applies the resulting [`Step`]s to the GPUs that are not in use.

mod apply;
mod error;
mod observe;
mod plan;
mod state;

pub use apply::{Outcome, find_desired_profiles, reconcile_layouts};
pub use error::{Error, LayoutError};
pub use observe::{count_gpus, read_gpu};
pub use plan::{Step, plan_layout};
pub use state::{Device, Gpu, Instance, Mode, Placement, Profile};
