//! Profiling: what CUPTI reports to the application, and the timeline of `outboard run --trace`.
//!
//! The client records calls itself. The GPU's activity comes from the application's own CUPTI library, which runs in each
//! worker. `docs/design/profiling.md` describes the whole.

pub mod activity;
pub mod advice;
pub mod clock;
pub mod collector;
pub mod library;
pub mod profiler;
pub mod remote_cupti;
pub mod trace;
