//! `outboard verify-cuda`: a CUDA program that checks results and measures speed. It loads the client as any other
//! program would, and its environment selects the server, the GPU and the link.

use std::ffi::{c_char, c_void};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::ptr::null_mut;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use libloading::Library;
use outboard_appliance::paths::{CLIENT_DIR, find_client_library_directory};
use serde::{Deserialize, Serialize};

const CHECK_WORD_COUNT: u32 = 1 << 20;
const CHECK_BYTES: usize = CHECK_WORD_COUNT as usize * size_of::<u32>();
/// Large enough that the start and the end of a copy do not lower the bandwidth of a fast link.
const BANDWIDTH_BYTES: usize = 128 << 20;
const MEASUREMENT_TIME: Duration = Duration::from_millis(250);
const THREADS_PER_BLOCK: u32 = 256;
const ADDEND: u32 = 0x0101_0101;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Speed {
    /// Of a four-byte copy from the GPU.
    pub round_trip_microseconds: f64,
    pub upload_bytes_per_second: f64,
    pub download_bytes_per_second: f64,
}

/// Calls a driver function whose arguments have the given types, and converts its status to a `Result`.
macro_rules! call_driver {
    ($driver:expr, $name:ident($($argument:expr => $type:ty),*)) => {{
        let function = $driver.get::<unsafe extern "C" fn($($type),*) -> i32>(stringify!($name))?;
        let status = function($($argument),*);
        ensure!(status == 0, "{} returned CUDA error {status}", stringify!($name));
    }};
}

pub fn run() -> Result<ExitCode> {
    let image_directory = Path::new(CLIENT_DIR).is_dir().then(|| PathBuf::from(CLIENT_DIR));
    let path = image_directory.map_or_else(find_client_library_directory, Ok)?.join("libcuda.so.1");
    // SAFETY: the library is Outboard's client. It is leaked, because it starts threads.
    let driver = unsafe { Library::new(&path) }.with_context(|| format!("cannot load {}", path.display()))?;
    let gpu = Gpu::open(Box::leak(Box::new(driver)))?;
    gpu.check_results()?;
    println!("{}", serde_json::to_string(&gpu.measure_speed()?)?);
    Ok(ExitCode::SUCCESS)
}

/// A context with a device buffer and a pinned host buffer of [`BANDWIDTH_BYTES`] each, which are never freed.
struct Gpu {
    driver: &'static Library,
    device_buffer: u64,
    host_buffer: *mut c_void,
}

impl Gpu {
    fn open(driver: &'static Library) -> Result<Self> {
        let (mut context, mut gpu) = (null_mut(), Self { driver, device_buffer: 0, host_buffer: null_mut() });
        // SAFETY: the signatures are those of `cuda.h`, and every pointer is to a local variable.
        unsafe {
            call_driver!(driver, cuInit(0 => u32));
            call_driver!(driver, cuDevicePrimaryCtxRetain(&mut context => *mut *mut c_void, 0 => i32));
            call_driver!(driver, cuCtxSetCurrent(context => *mut c_void));
            call_driver!(driver, cuMemAlloc_v2(&mut gpu.device_buffer => *mut u64, BANDWIDTH_BYTES => usize));
            call_driver!(driver, cuMemAllocHost_v2(&mut gpu.host_buffer => *mut *mut c_void, BANDWIDTH_BYTES => usize));
        }
        Ok(gpu)
    }

    fn upload(&self, len: usize) -> Result<()> {
        // SAFETY: the signature is that of `cuda.h`, and no caller exceeds the buffers' size.
        unsafe {
            call_driver!(self.driver, cuMemcpyHtoD_v2(self.device_buffer => u64, self.host_buffer => *mut c_void, len => usize));
        }
        Ok(())
    }

    fn download(&self, len: usize) -> Result<()> {
        // SAFETY: as in `upload`.
        unsafe {
            call_driver!(self.driver, cuMemcpyDtoH_v2(self.host_buffer => *mut c_void, self.device_buffer => u64, len => usize));
        }
        Ok(())
    }

    /// Adds [`ADDEND`] to the first [`CHECK_WORD_COUNT`] words of the device buffer.
    fn launch_kernel(&self) -> Result<()> {
        let (mut module, mut function) = (null_mut(), null_mut());
        let (address, count, addend) = (self.device_buffer, CHECK_WORD_COUNT, ADDEND);
        let arguments: [*const c_void; 4] = [
            (&raw const address).cast(),
            (&raw const address).cast(),
            (&raw const count).cast(),
            (&raw const addend).cast(),
        ];
        let code = concat!(include_str!("add_words.ptx"), "\0");
        // SAFETY: the signatures are those of `cuda.h`, both strings end in NUL, and `arguments` matches the kernel.
        unsafe {
            call_driver!(self.driver, cuModuleLoadData(&mut module => *mut *mut c_void, code.as_ptr() => *const u8));
            call_driver!(self.driver, cuModuleGetFunction(
                &mut function => *mut *mut c_void, module => *mut c_void, c"add_words".as_ptr() => *const c_char));
            call_driver!(self.driver, cuLaunchKernel(
                function => *mut c_void, count / THREADS_PER_BLOCK => u32, 1 => u32, 1 => u32,
                THREADS_PER_BLOCK => u32, 1 => u32, 1 => u32, 0 => u32, null_mut() => *mut c_void,
                arguments.as_ptr() => *const *const c_void, null_mut() => *mut c_void));
        }
        Ok(())
    }

    fn check_results(&self) -> Result<()> {
        let get_input = |index: u32| index.wrapping_mul(0x9e37_79b9);
        let get_word = |index: u32| self.host_buffer.cast::<u32>().wrapping_add(index as usize);
        // SAFETY: the words are in the host buffer, which no copy is using.
        (0..CHECK_WORD_COUNT).for_each(|index| unsafe { get_word(index).write(get_input(index)) });
        self.upload(CHECK_BYTES)?;
        self.launch_kernel()?;
        self.download(CHECK_BYTES)?;
        for index in 0..CHECK_WORD_COUNT {
            // SAFETY: as above.
            let (actual, expected) = (unsafe { get_word(index).read() }, get_input(index).wrapping_add(ADDEND));
            ensure!(actual == expected, "wrong result: word {index} is {actual:#x}, expected {expected:#x}");
        }
        Ok(())
    }

    fn measure_speed(&self) -> Result<Speed> {
        let measure_bandwidth = |copy: fn(&Self, usize) -> Result<()>| {
            let measure = |len: usize| measure_median(|| copy(self, len)).map(|seconds| len as f64 / seconds);
            let estimate = measure(CHECK_BYTES)?;
            // On a slow link the large copy would take too long, and the small one is accurate.
            if estimate * MEASUREMENT_TIME.as_secs_f64() < BANDWIDTH_BYTES as f64 {
                Ok(estimate)
            } else {
                measure(BANDWIDTH_BYTES)
            }
        };
        Ok(Speed {
            round_trip_microseconds: measure_median(|| self.download(size_of::<u32>()))? * 1e6,
            upload_bytes_per_second: measure_bandwidth(Self::upload)?,
            download_bytes_per_second: measure_bandwidth(Self::download)?,
        })
    }
}

/// Returns the median duration of `operation` in seconds, after one run that registers its memory.
fn measure_median(operation: impl Fn() -> Result<()>) -> Result<f64> {
    operation()?;
    let (mut durations, start) = (Vec::new(), Instant::now());
    while durations.is_empty() || start.elapsed() < MEASUREMENT_TIME {
        let run_start = Instant::now();
        operation()?;
        durations.push(run_start.elapsed());
    }
    durations.sort();
    Ok(durations[durations.len() / 2].as_secs_f64())
}
