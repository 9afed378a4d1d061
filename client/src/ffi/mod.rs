//! The C interface: exported symbols, export tables, NVML and CUPTI. Every static and thread-local of the crate is here.

mod cupti;
mod entry;
mod export_tables;
mod exports;
mod fork;
mod globals;
mod nvml;
mod startup;
mod symbol_table;
