//! MIG tests on the mock NVML of `tests/sim`, which has the profiles and placements of an H100.

mod layouts;
mod machine;
mod server;
