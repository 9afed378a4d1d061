//! The decisions that `outboard config apply` makes before it changes any node.

mod numbering;
mod plan;
mod revocations;
mod staleness;

pub use numbering::{choose_number, is_behind, is_plausible_number};
pub use plan::{Change, Impact, plan_changes};
pub use revocations::collect_proven_revocations;
pub use staleness::find_stale_base;
