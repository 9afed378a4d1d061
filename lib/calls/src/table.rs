//! Every call, with a file for each area of the API. The `calls!` macro in `call.rs` documents the syntax.
//!
//! Ids are part of the wire format: an entry never changes its id, and a new entry takes an unused one.

use std::sync::LazyLock;

use crate::call::CallInfo;

macro_rules! areas {
    ($($module:ident $title:literal,)*) => {
        $(mod $module; pub use $module::*;)*

        /// The driver's calls, grouped by the title of their area.
        pub const DRIVER: &[(&str, &[&CallInfo])] = &[$(($title, $module::CALLS)),*];
    };
}

areas! {
    device "Devices",
    context "Contexts",
    module "Modules and libraries",
    kernel "Kernels",
    memory "Memory",
    copy "Copies and memsets",
    stream "Streams and events",
    graph "Graphs",
    texture "Arrays and textures",
    legacy32 "The 32-bit calls of CUDA 3.1 and earlier",
}

mod internal;
mod nvml;
pub mod prelude;
mod unsupported;

pub use internal::*;
pub use nvml::*;
pub use unsupported::UNSUPPORTED;

#[allow(unused_qualifications, reason = "every area has a list of this name")]
pub const NVML: &[&CallInfo] = nvml::CALLS;
/// Calls that the worker implements itself.
#[allow(unused_qualifications, reason = "every area has a list of this name")]
pub const INTERNAL: &[&CallInfo] = internal::CALLS;
/// Every id is below this.
pub const ID_LIMIT: usize = 2048;

pub fn iter_calls() -> impl Iterator<Item = &'static CallInfo> {
    DRIVER.iter().flat_map(|(_, calls)| *calls).chain(NVML).chain(INTERNAL).copied()
}

#[inline]
pub fn find_call(id: u16) -> Option<&'static CallInfo> {
    static BY_ID: LazyLock<Vec<Option<&CallInfo>>> = LazyLock::new(|| {
        let mut by_id = vec![None; ID_LIMIT];
        iter_calls().for_each(|info| by_id[usize::from(info.id)] = Some(info));
        by_id
    });
    *BY_ID.get(usize::from(id))?
}
