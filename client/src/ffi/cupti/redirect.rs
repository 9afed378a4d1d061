//! Redirects the functions of a loaded `libcupti.so` to the client's, by overwriting the start of each with a jump.
//!
//! PyTorch and JAX load the library from their own packages, whatever the library path says, so a replacement of the file
//! would need `LD_PRELOAD` in every process.

use std::{collections::BTreeSet, path::PathBuf, ptr::NonNull};

use nix::sys::mman::{ProtFlags, mprotect};
use parking_lot::Mutex;

use crate::{
    ffi::{
        cupti::functions,
        globals::{PROCESS, PROFILER},
    },
    profiling::{
        library::{self, CuptiLibrary},
        profiler::Profiler,
    },
    state::arena::PAGE_SIZE,
};

/// Runs when the client is loaded, since an application may call CUPTI before `cuInit`.
#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = {
    extern "C" fn redirect_at_load() {
        let _ = std::panic::catch_unwind(redirect_loaded_libraries);
    }
    redirect_at_load
};

/// Redirects each CUPTI library that has been loaded since the last call.
pub fn redirect_loaded_libraries() {
    static SEEN_PATHS: Mutex<BTreeSet<PathBuf>> = Mutex::new(BTreeSet::new());
    let mut paths = library::list_loaded_paths();
    // The lock is not held while opening a library: the constructor runs under the dynamic loader's lock.
    paths.retain(|path| SEEN_PATHS.lock().insert(path.clone()));
    for library in paths.into_iter().filter_map(CuptiLibrary::open) {
        let collector = &PROFILER.get_or_init(Profiler::default).collector;
        // Records have the layout of one version, so a second library's functions report that they are unsupported.
        let Ok(()) = collector.library.set(library) else { continue };
        let library = collector.library.wait();
        let redirect = |&(name, replacement)| {
            // SAFETY: the replacement has the function's signature, and each listed function is longer than the jump.
            library.find_function(name).map_or(Ok(()), |function| unsafe { write_jump(function, replacement) })
        };
        if let Err(error) = functions::list_replacements().iter().try_for_each(redirect) {
            let reason = format!("the code of {} cannot be made writable ({error})", library.path.display());
            let _ = PROCESS.report_unsupported("profiling", &reason);
        }
    }
}

/// Logs why a function of NVIDIA's own CUPTI, which has just asked for the driver's interface, is going to fail.
pub fn report_direct_call() {
    redirect_loaded_libraries();
    let reason = "only the activity and callback functions of one shared libcupti.so work. Both libraries must be loaded \
                  before the first of them is called, if necessary with LD_PRELOAD";
    let _ = PROCESS.report_unsupported("this use of CUPTI", reason);
}

/// # Safety
/// No thread is running the first 12 bytes of `function`, and `target` can take its place.
unsafe fn write_jump(function: *mut u8, target: usize) -> nix::Result<()> {
    const MOV_RAX: [u8; 2] = [0x48, 0xb8];
    const JMP_RAX: [u8; 2] = [0xff, 0xe0];
    let code = [&MOV_RAX[..], &target.to_le_bytes(), &JMP_RAX].concat();
    let page_offset = function as usize % PAGE_SIZE;
    let page = NonNull::new(function.sub(page_offset).cast()).ok_or(nix::Error::EFAULT)?;
    let protection = ProtFlags::PROT_READ | ProtFlags::PROT_EXEC;
    mprotect(page, page_offset + code.len(), protection | ProtFlags::PROT_WRITE)?;
    function.copy_from_nonoverlapping(code.as_ptr(), code.len());
    mprotect(page, page_offset + code.len(), protection)
}

#[cfg(test)]
mod tests {
    use nix::sys::mman::{MapFlags, mmap_anonymous};

    use super::*;

    #[test]
    fn jump_can_span_two_pages() {
        extern "C" fn add_one(value: u32) -> u32 {
            value + 1
        }
        // SAFETY: the mapping is new, and holds the jump once it is written.
        unsafe {
            let pages =
                mmap_anonymous(None, (2 * PAGE_SIZE).try_into().unwrap(), ProtFlags::PROT_READ, MapFlags::MAP_PRIVATE);
            let function = pages.unwrap().as_ptr().cast::<u8>().add(PAGE_SIZE - 4);
            write_jump(function, add_one as *const () as usize).unwrap();
            assert_eq!(std::mem::transmute::<*mut u8, extern "C" fn(u32) -> u32>(function)(41), 42);
        }
    }
}
