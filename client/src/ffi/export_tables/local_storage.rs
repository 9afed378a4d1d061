//! The table through which NVIDIA's libraries attach values to a context.

use outboard_calls::{Out, Status, types::Context};

use crate::{
    api::context,
    ffi::entry,
    state::contexts::{LocalStorageDestructor, LocalStorageEntry},
};

/// # Safety
/// `destructor` can be called with `key` and `value` until the entry is removed.
pub unsafe extern "C" fn set_value(
    handle: Context,
    key: usize,
    value: usize,
    destructor: LocalStorageDestructor,
) -> Status {
    entry::serve_table_function(|cx| {
        let mut entries = context::resolve_context(cx, handle)?.local_storage.write();
        entries.retain(|entry| entry.key != key);
        entries.push(LocalStorageEntry { key, value, destructor });
        Ok(())
    })
}

pub extern "C" fn remove_value(handle: Context, key: usize) -> Status {
    entry::serve_table_function(|cx| {
        context::resolve_context(cx, handle)?.local_storage.write().retain(|entry| entry.key != key);
        Ok(())
    })
}

pub unsafe extern "C" fn get_value(value: Out<usize>, handle: Context, key: usize) -> Status {
    entry::serve_table_function(|cx| {
        let entries = context::resolve_context(cx, handle)?.local_storage.read();
        value.write(entries.iter().find(|entry| entry.key == key).ok_or(Status::INVALID_HANDLE)?.value)
    })
}
