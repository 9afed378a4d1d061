//! The application's subscription to CUPTI's callbacks.

use std::{collections::BTreeSet, ffi::c_char};

use outboard_calls::types::{Context, Handle};
use parking_lot::RwLock;

use crate::{
    error::{CuptiError, CuptiResult},
    state::timeline::ThreadProfile,
};

pub type CallbackFunction = unsafe extern "C" fn(user_data: usize, domain: u32, callback_id: u32, data: *const u8);

/// `CUpti_CallbackData`.
#[repr(C)]
pub struct ApiCallbackData {
    /// 0 when the call starts, and 1 when it ends.
    pub site: u32,
    pub function_name: *const c_char,
    pub parameters: *const u8,
    pub result: *const u32,
    pub kernel_name: usize,
    pub context: Context,
    pub context_id: u32,
    pub correlation_data: *mut u64,
    pub correlation_id: u32,
}

/// `CUpti_ResourceData`.
#[repr(C)]
pub struct ResourceData {
    pub context: Context,
    pub stream: Handle,
    pub descriptor: *const Handle,
}

struct Subscription {
    function: CallbackFunction,
    user_data: usize,
    /// Pairs of a domain and a callback ID.
    enabled: BTreeSet<(u32, u32)>,
}

/// As natively before CUDA 13.2, there is at most one subscription.
#[derive(Default)]
pub struct Subscriber(RwLock<Option<Subscription>>);

impl Subscriber {
    pub fn subscribe(&self, function: CallbackFunction, user_data: usize) -> CuptiResult {
        match &mut *self.0.write() {
            Some(_) => Err(CuptiError::MULTIPLE_SUBSCRIBERS),
            vacant => {
                *vacant = Some(Subscription { function, user_data, enabled: BTreeSet::new() });
                Ok(())
            }
        }
    }

    pub fn unsubscribe(&self) -> CuptiResult {
        self.0.write().take().map(drop).ok_or(CuptiError::INVALID_PARAMETER)
    }

    pub fn set_enabled(
        &self,
        domain: u32,
        callback_ids: impl IntoIterator<Item = u32>,
        is_enabled: bool,
    ) -> CuptiResult {
        let mut subscription = self.0.write();
        let enabled = &mut subscription.as_mut().ok_or(CuptiError::INVALID_PARAMETER)?.enabled;
        for key in callback_ids.into_iter().map(|id| (domain, id)) {
            _ = if is_enabled { enabled.insert(key) } else { enabled.remove(&key) };
        }
        Ok(())
    }

    pub fn is_enabled(&self, domain: u32, callback_id: u32) -> bool {
        self.0.read().as_ref().is_some_and(|subscription| subscription.enabled.contains(&(domain, callback_id)))
    }

    pub fn has_enabled_callbacks(&self) -> bool {
        self.0.read().as_ref().is_some_and(|subscription| !subscription.enabled.is_empty())
    }

    /// Calls the application's function with `data`. No lock is held, since it may call CUPTI.
    ///
    /// # Safety
    /// `data` is the structure of `domain`.
    pub unsafe fn run_callback<T>(&self, thread: &ThreadProfile, domain: u32, callback_id: u32, data: &T) {
        let target = self.0.read().as_ref().map(|subscription| (subscription.function, subscription.user_data));
        if let Some((function, user_data)) = target {
            thread.is_in_callback.set(true);
            function(user_data, domain, callback_id, std::ptr::from_ref(data).cast());
            thread.is_in_callback.set(false);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    unsafe extern "C" fn ignore_callback(_: usize, _: u32, _: u32, _: *const u8) {}

    #[test]
    fn unsubscribing_disables_callbacks() {
        let subscriber = Subscriber::default();
        subscriber.subscribe(ignore_callback, 0).and_then(|()| subscriber.set_enabled(1, [7], true)).unwrap();
        assert_eq!(subscriber.subscribe(ignore_callback, 0), Err(CuptiError::MULTIPLE_SUBSCRIBERS));
        assert!(subscriber.is_enabled(1, 7) && !subscriber.is_enabled(2, 7));
        subscriber.unsubscribe().and_then(|()| subscriber.subscribe(ignore_callback, 0)).unwrap();
        assert!(!subscriber.has_enabled_callbacks());
    }
}
