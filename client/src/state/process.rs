//! Process-wide state that exists before `cuInit`.

use std::{
    collections::{BTreeMap, BTreeSet},
    ffi::{CStr, CString},
    sync::OnceLock,
};

use outboard_calls::Status;
use parking_lot::Mutex;

use crate::state::{subscriber::Subscriber, timeline::Timeline};

#[derive(Default)]
pub struct ProcessState {
    /// The features that have been logged as unsupported.
    reported_features: Mutex<BTreeSet<String>>,
    interned_strings: Mutex<BTreeSet<&'static CStr>>,
    /// The addresses of interned error names and descriptions, by call id and error code.
    pub error_strings: Mutex<BTreeMap<(u16, i32), usize>>,
    /// The CUDA version that is reported to the application.
    pub driver_version: OnceLock<i32>,
    pub timeline: Timeline,
    pub subscriber: Subscriber,
}

impl ProcessState {
    /// Logs that `feature` is unsupported, once for each feature, and returns `CUDA_ERROR_NOT_SUPPORTED`.
    #[cold]
    pub fn report_unsupported(&self, feature: &str, reason: &str) -> Status {
        outboard_session::start_logging();
        if self.reported_features.lock().insert(feature.into()) {
            log::warn!("{feature} is not supported: {reason}");
        }
        Status::NOT_SUPPORTED
    }

    /// Returns the address of a NUL-terminated copy of `text` that is never freed.
    pub fn intern_string(&self, text: &[u8]) -> usize {
        let (text, mut strings) = (CString::new(text).unwrap_or_default(), self.interned_strings.lock());
        let interned = strings.get(&*text).copied().unwrap_or_else(|| Box::leak(text.into_boxed_c_str()));
        strings.insert(interned);
        interned.as_ptr() as usize
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn equal_strings_share_one_copy() {
        let process = ProcessState::default();
        assert_eq!(process.intern_string(b"kernel"), process.intern_string(b"kernel"));
        assert_ne!(process.intern_string(b"kernel"), process.intern_string(b"other"));
    }
}
