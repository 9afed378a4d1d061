//! Reports launches to the mock of CUPTI in `tests/sim/cupti`.

use std::ffi::{CStr, c_char};
use std::sync::OnceLock;

type LaunchObserver = extern "C" fn(kernel_name: *const c_char);

static OBSERVER: OnceLock<LaunchObserver> = OnceLock::new();

#[unsafe(no_mangle)]
pub extern "C" fn simSetLaunchObserver(observer: LaunchObserver) {
    OBSERVER.get_or_init(|| observer);
}

pub fn report_launch(kernel_name: &'static CStr) {
    OBSERVER.get().inspect(|observer| observer(kernel_name.as_ptr()));
}
