//! The lease API of `gpu-serverd`.
//!
//! A client opens it with [`ClientHello::Leases`](crate::handshake::ClientHello::Leases), receives a [`ServerStatus`],
//! and then sends any number of [`Request`]s.

mod device;
mod error;
mod format;
mod grant;
mod history;
mod holder;
mod quota;
mod request;
mod status;
mod swap;

pub use device::{DeviceRequest, Gpu};
pub use error::InvalidRequest;
pub use format::{ByteSize, format_counts};
pub use grant::{Lease, LeaseStatus};
pub use history::{HISTORY_PAGE_SIZE, HistoryGroup, HistoryPage, HistoryQuery, MILLIS_PER_DAY, UsageTotal};
pub use holder::Holder;
pub use quota::{PendingGrant, QUOTA_EXCEEDED_STATUS, QuotaAmount, QuotaCount, QuotaDecision, QuotaReport, QuotaTable};
pub use request::{AcquireResponse, LeaseRequest, MAX_TTL_SECONDS, REMOVED_FROM_QUEUE_STATUS, Request, Ticket};
pub use status::{DrainState, DrainStatus, PAGE_SIZE, PROGRAM_PAGE_SIZE, Program, ServerStatus, Usage, UsageEntry};
pub use swap::{SwapBlocker, SwapState, SwapStatus};
