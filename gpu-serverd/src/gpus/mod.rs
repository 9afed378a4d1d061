//! This machine's GPUs: their inventory, health, MIG layouts, NVSwitches, and the adapters and cores nearest to them.

mod checks;
mod fabric_manager;
mod health;
mod inventory;
mod locality;
mod mig;
mod readiness;
mod route;

pub use checks::Telemetry;
pub use fabric_manager::run_fabric_manager;
pub use health::HealthMonitor;
pub use inventory::{Inventory, list_nvml_uuids, list_uuids};
pub use locality::{bind_to_nearest_cpus, read_topology};
pub use mig::MigReconciler;
pub use readiness::probe_driver;
pub use route::RouteSelector;
