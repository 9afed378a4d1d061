//! Pointers to libibverbs objects.

/// A pointer to a libibverbs object, which any thread may use.
pub(crate) struct Handle<T>(pub *mut T);

// SAFETY: libibverbs and its providers lock their own objects.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Handle<T> {}
