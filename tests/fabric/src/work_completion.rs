//! Work completions. `ibv_wc` has private fields and no constructor.

use ibverbs_sys::{ibv_wc, ibv_wc_status};

/// The leading fields of `struct ibv_wc`.
#[repr(C)]
struct LeadingFields {
    id: u64,
    status: ibv_wc_status::Type,
}

pub fn create_completion(id: u64, status: ibv_wc_status::Type, immediate: u32) -> ibv_wc {
    let mut completion = ibv_wc::default();
    completion.imm_data = immediate;
    // SAFETY: `ibv_wc` has the C layout, which starts with these fields.
    unsafe {
        let fields = (&raw mut completion).cast::<LeadingFields>();
        ((*fields).id, (*fields).status) = (id, status);
    }
    completion
}
