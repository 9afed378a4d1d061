//! `outboard` and standard D-Bus tools against real `noded` processes, without booting a machine.

mod config;
mod discovery;
mod gateway;
mod keys;
mod machine;
mod monitor;
mod sandbox;
mod upgrades;
