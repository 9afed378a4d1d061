//! Upgrades, Secure Boot and power failures. They take dozens of boots, so only `make test-lab-upgrades` runs them.

mod life_cycle;
mod power_failures;
mod secure_boot;
mod variants;
