//! Stream operations that interact with the host: waits and writes on memory, host functions and callbacks.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::SeqCst};

use super::stream::{Completion, submit_operation};
use crate::abi::{Address, Handle};
use crate::error::*;
use crate::queue::{StickyError, Work};
use crate::state::*;
use crate::sync::POLL_INTERVAL;

/// An aligned word of 4 or 8 bytes.
#[derive(Clone, Copy)]
struct Word {
    address: Address,
    bytes: usize,
}

impl Word {
    /// Shifts `value` to the high bits, so that one comparison serves both widths.
    fn align_left(self, value: u64) -> u64 {
        value << (64 - 8 * self.bytes)
    }

    fn load(self) -> u64 {
        // SAFETY: `submit_work` checked that the word is aligned and inside an allocation, which must outlive the work.
        unsafe {
            match self.bytes {
                4 => AtomicU32::from_ptr(self.address as *mut u32).load(SeqCst).into(),
                _ => AtomicU64::from_ptr(self.address as *mut u64).load(SeqCst),
            }
        }
    }

    fn store(self, value: u64) {
        // SAFETY: as for `load`.
        unsafe {
            match u32::try_from(value) {
                Ok(value) if self.bytes == 4 => AtomicU32::from_ptr(self.address as *mut u32).store(value, SeqCst),
                _ => AtomicU64::from_ptr(self.address as *mut u64).store(value, SeqCst),
            }
        }
    }

    fn submit_work(self, stream: Handle, body: impl Fn(&StickyError) -> Status + Send + Sync + 'static) -> Status {
        let driver = lock_driver()?;
        require(self.address.is_multiple_of(self.bytes), INVALID_VALUE)?;
        driver.check_range(self.address, self.bytes)?;
        submit_operation(driver, stream, Operation::MemoryValue(Work::new(body)), Completion::Asynchronous)
    }

    fn submit_wait(self, stream: Handle, value: u64, flags: u32) -> Status {
        require(flags <= 3, INVALID_VALUE)?;
        let value = self.align_left(value);
        let is_satisfied = move |current: u64| match flags {
            0 => current.wrapping_sub(value).cast_signed() >= 0,
            1 => current == value,
            2 => current & value != 0,
            _ => current | value != self.align_left(u64::MAX),
        };
        self.submit_work(stream, move |sticky_error| {
            while !is_satisfied(self.align_left(self.load())) {
                sticky_error.check()?;
                std::thread::sleep(POLL_INTERVAL);
            }
            Ok(())
        })
    }

    fn submit_write(self, stream: Handle, value: u64, flags: u32) -> Status {
        require(flags <= 1, INVALID_VALUE)?;
        self.submit_work(stream, move |_| {
            self.store(value);
            Ok(())
        })
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn cuStreamWaitValue32_v2(stream: Handle, address: Address, value: u32, flags: u32) -> Status {
    Word { address, bytes: 4 }.submit_wait(stream, value.into(), flags)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuStreamWaitValue64_v2(stream: Handle, address: Address, value: u64, flags: u32) -> Status {
    Word { address, bytes: 8 }.submit_wait(stream, value, flags)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuStreamWriteValue32_v2(stream: Handle, address: Address, value: u32, flags: u32) -> Status {
    Word { address, bytes: 4 }.submit_write(stream, value.into(), flags)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuStreamWriteValue64_v2(stream: Handle, address: Address, value: u64, flags: u32) -> Status {
    Word { address, bytes: 8 }.submit_write(stream, value, flags)
}

pub fn build_host_operation(parameters: HostParameters) -> Result<Operation> {
    let function = parameters.function.ok_or(INVALID_VALUE)?;
    let work = Work::new(move |_| {
        function(parameters.data);
        Ok(())
    });
    Ok(Operation::Host(parameters, work))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuLaunchHostFunc(stream: Handle, function: Option<extern "C" fn(Address)>, data: Address) -> Status {
    let operation = build_host_operation(HostParameters { function, data })?;
    submit_operation(lock_driver()?, stream, operation, Completion::Asynchronous)
}

pub type Callback = extern "C" fn(Handle, Status, Address);

/// Unlike a host function, a callback also runs after a fault, and receives the sticky error.
#[unsafe(no_mangle)]
pub extern "C" fn cuStreamAddCallback(stream: Handle, callback: Option<Callback>, data: Address, flags: u32) -> Status {
    let callback = callback.filter(|_| flags == 0).ok_or(INVALID_VALUE)?;
    let work = Work::new_unconditional(move |sticky_error| callback(stream, sticky_error.check(), data));
    let fence = lock_driver()?.enqueue_work(stream, None, work)?;
    fence.wait_for_capacity();
    Ok(())
}
