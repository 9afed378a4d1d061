//! A worker: one process that runs the real driver for one client process.
//!
//! A kernel can write to this process's memory, so the whole process counts as the tenant's code. The worker trusts its
//! client, and the sandbox protects everything else.
//!
//! Each module imports only from the rows above it:
//!
//! | Modules | Purpose |
//! |---|---|
//! | `error`, `process` | Result types; threads and exit |
//! | `driver`, `connection`, `sandbox` | NVIDIA's libraries; messages to the client; confinement |
//! | `daemon` | The tenant, its accounts, and the descriptor broker |
//! | `services` | Coherence, callbacks, output, quota, swap, throttling and the NVML view |
//! | `dispatch` | Runs one request through a hook or on the driver |
//! | `scheduler` | Reads and orders requests on executor threads |
//! | `trampolines` | C entry points for driver callbacks |
//! | `startup` | Builds all of the above |

mod connection;
mod daemon;
mod dispatch;
pub mod driver;
mod error;
mod process;
mod sandbox;
mod scheduler;
mod services;
mod startup;
mod trampolines;

pub use sandbox::tenant_storage::mount_tenant_storage;
pub use startup::{Args, run};
