//! The simulated machine, configured by environment variables.
//!
//! | Variable | Meaning |
//! |---|---|
//! | `OUTBOARD_SIM_GPUS` | The number of GPUs. The default is 1. |
//! | `OUTBOARD_SIM_MEMORY` | The memory of each GPU in MiB. The default is 80 GiB. |
//! | `OUTBOARD_SIM_MACHINE` | The machine's name, from which the UUIDs are derived. Processes with the same name share the GPUs' capacity, through the directory `/dev/shm/outboard-sim-NAME`. Without a name, each process has its own GPUs. |
//!
//! While the file `fault-N` in that directory contains `hang`, calls on GPU N block. While it contains `lost`, they fail.
//! With `xid NUMBER` NVML reports that event once, with `fabric` a failed NVLink registration, and with `mig` it fails
//! to change the MIG mode. A process that calls `cuInit` while the file `fabric-pending` exists always gets error 802.

mod gpus;
mod machine_shm;
pub mod mig;
mod usage;
mod visibility;

pub use gpus::{Device, is_fabric_ready, list_gpus};
pub use usage::{MemoryCharge, get_free_memory, list_process_memory};
pub use visibility::{VISIBLE_DEVICES, get_device};
