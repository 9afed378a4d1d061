//! NVIDIA's profiling library. The client sends its program's own copy, so that records have the layout it expects.

use std::{
    ffi::CStr,
    fs::File,
    io::Write,
    os::fd::AsRawFd,
    ptr::{NonNull, null_mut},
};

use anyhow::Context;
use nix::sys::memfd::{MFdFlags, memfd_create};
use parking_lot::Mutex;

pub const CUPTI_ERROR_NOT_SUPPORTED: u32 = 27;
/// CUPTI returns a buffer only once all its records are complete, so a small one delivers them sooner.
const BUFFER_WORDS: usize = 1 << 15;

struct ActivityBuffer {
    words: Box<[u64; BUFFER_WORDS]>,
    valid_bytes: usize,
}

/// CUPTI passes no argument of ours to its buffer callbacks.
static COMPLETED_BUFFERS: Mutex<Vec<ActivityBuffer>> = Mutex::new(Vec::new());

unsafe extern "C" fn allocate_buffer(buffer: &mut *mut u64, len: &mut usize, max_records: &mut usize) {
    let words = Box::into_raw(vec![0u64; BUFFER_WORDS].into_boxed_slice());
    (*buffer, *len, *max_records) = (words.cast(), BUFFER_WORDS * size_of::<u64>(), 0);
}

unsafe extern "C" fn complete_buffer(_: usize, _: u32, buffer: Option<NonNull<u64>>, _: usize, valid_bytes: usize) {
    // SAFETY: the buffer came from `allocate_buffer`.
    let words = buffer.map(|buffer| unsafe { Box::from_raw(buffer.as_ptr().cast()) });
    COMPLETED_BUFFERS.lock().extend(words.map(|words| ActivityBuffer { words, valid_bytes }));
}

pub struct Cupti {
    library: libloading::Library,
}

impl Cupti {
    /// Loads the shared library whose file holds `image`. The result must never be dropped.
    pub fn load(image: &[u8]) -> anyhow::Result<Self> {
        let mut file = File::from(memfd_create("libcupti", MFdFlags::MFD_CLOEXEC).context("cannot create its file")?);
        file.write_all(image).context("cannot write its file")?;
        // SAFETY: the client is trusted with this process.
        Ok(Self { library: unsafe { libloading::Library::new(format!("/proc/self/fd/{}", file.as_raw_fd())) }? })
    }

    /// Calls the function `name`, which takes up to four integers or pointers, and returns its `CUptiResult`.
    ///
    /// # Safety
    /// `arguments` meet the function's documented requirements.
    pub unsafe fn call(&self, name: &CStr, arguments: [usize; 4]) -> u32 {
        let [first, second, third, fourth] = arguments;
        // SAFETY: the ABI lets a function ignore trailing arguments. The caller guarantees the rest.
        unsafe {
            let function = self.library.get::<unsafe extern "C" fn(usize, usize, usize, usize) -> u32>(name);
            function.map_or(CUPTI_ERROR_NOT_SUPPORTED, |function| function(first, second, third, fourth))
        }
    }

    pub fn register_buffer_callbacks(&self) -> u32 {
        let [allocate, complete] =
            [allocate_buffer as *const (), complete_buffer as *const ()].map(|function| function as usize);
        // SAFETY: both functions have the signatures that CUPTI declares.
        unsafe { self.call(c"cuptiActivityRegisterCallbacks", [allocate, complete, 0, 0]) }
    }

    /// Returns the name of the callback `id` in `domain`, or an empty one if there is none.
    pub fn get_callback_name(&self, domain: u32, id: u32) -> &CStr {
        let mut name = c"".as_ptr();
        // SAFETY: on success the function returns a string in the library.
        unsafe {
            let result = self.call(c"cuptiGetCallbackName", [domain as usize, id as usize, &raw mut name as usize, 0]);
            if result == 0 && !name.is_null() { CStr::from_ptr(name) } else { c"" }
        }
    }

    /// Calls `visit` with each record in the buffers that CUPTI has completed, and frees them.
    pub fn drain_records(&self, mut visit: impl FnMut(&[u8])) {
        let buffers = std::mem::take(&mut *COMPLETED_BUFFERS.lock());
        for ActivityBuffer { words, valid_bytes } in buffers {
            let (start, mut record, mut offsets) = (words.as_ptr() as usize, null_mut::<u8>(), Vec::new());
            // SAFETY: `record` is null or the previous record of this buffer.
            while unsafe { self.call(c"cuptiActivityGetNextRecord", [start, valid_bytes, &raw mut record as usize, 0]) }
                == 0
            {
                offsets.push(record as usize - start);
            }
            offsets.push(valid_bytes);
            offsets.windows(2).for_each(|bounds| visit(&zerocopy::IntoBytes::as_bytes(&*words)[bounds[0]..bounds[1]]));
        }
    }
}
