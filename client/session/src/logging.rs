//! The client's logger.

use outboard_common::logging::{self, Format};

/// Sends log records to standard error, filtered by `OUTBOARD_LOG`. Later calls have no effect.
pub fn start_logging() {
    logging::init(Format::Library, "warn");
}
