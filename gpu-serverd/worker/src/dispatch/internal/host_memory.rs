//! Internal calls that access and pin the worker's host memory, and keep it coherent with the client's.

use std::{sync::atomic::AtomicU32, time::Instant};

use outboard_calls::table::{prelude::*, *};
use outboard_coherence::{
    PAGE_BYTES, cover_pages,
    wire::{Command, Operation},
};
use zerocopy::{IntoBytes, TryFromBytes};

use crate::{
    driver,
    error::CudaResult,
    process::read_available_kibibytes,
    services::{Services, coherence::PendingDownload, managed_copier::ManagedCopier},
};

pub unsafe fn read_memory(_: &Services, outboardRead { to, from, len }: outboardRead) -> CudaResult {
    // SAFETY: the client guarantees that both ranges are valid.
    unsafe { to.0.copy_from(from as _, len) };
    Ok(())
}

pub unsafe fn write_memory(_: &Services, outboardWrite { to, len, from }: outboardWrite) -> CudaResult {
    // SAFETY: the source is part of the request, and the client guarantees that the destination is valid.
    unsafe { from.0.copy_to(to as _, len) };
    Ok(())
}

pub unsafe fn pin_pages(services: &Services, call: outboardPin) -> CudaResult {
    let outboardPin { address, len, flags, staging, replaced } = call;
    if replaced != 0 {
        services.quota.pinned.release_ranges(replaced..replaced + 1);
    }
    services.quota.pinned.pin_with_quota(driver::get_current_device()?, address, len, staging != 0, || {
        // Faulting in more pages than are available would invoke the OOM killer instead of returning an error.
        if read_available_kibibytes().is_some_and(|available| len / 1024 > available) {
            return Err(Status::OUT_OF_MEMORY);
        }
        // SAFETY: the client has allocated the range in the arena, or mapped it with `outboardMapPages`.
        unsafe { driver::call(cuMemHostRegister_v2 { address, size: len, flags }) }
    })
}

pub unsafe fn discard_pages(services: &Services, outboardDiscard { address, len }: outboardDiscard) -> CudaResult {
    let (arena, range) = (services.connection.window.arena(), address..address.saturating_add(len));
    let is_in_arena = arena.contains(&address) && range.end <= arena.end;
    if !is_in_arena && !services.registered_pages.contains(&range) {
        return Err(Status::INVALID_VALUE);
    }
    services.coherence.cancel_downloads(&range);
    let advice =
        if is_in_arena && services.connection.kind.shares_memory() { libc::MADV_REMOVE } else { libc::MADV_DONTNEED };
    let pages = address.next_multiple_of(PAGE_BYTES)..range.end / PAGE_BYTES * PAGE_BYTES;
    // SAFETY: the pages lie in the range, which the client no longer uses.
    if !pages.is_empty() && unsafe { libc::madvise(pages.start as _, pages.len(), advice) } != 0 {
        return Err(Status::INVALID_VALUE);
    }
    // Destroying a context unpins its memory without `cuMemHostUnregister`. The client then discards the pages.
    services.quota.pinned.release_ranges(address..address + len);
    Ok(())
}

pub unsafe fn notify_download(services: &Services, call: outboardNotifyDownload) -> CudaResult {
    let outboardNotifyDownload { stream, id, flag, value, address, len } = call;
    // SAFETY: the client has allocated the flag and the range in the arena, which stays mapped.
    unsafe {
        driver::call(cuStreamWriteValue32_v2 { stream, address: flag, value, flags: 0 })?;
        let (flag, range) = (AtomicU32::from_ptr(flag as _), address..address + len);
        services.coherence.add_download(PendingDownload { id, flag, value, range, enqueued_at: Instant::now() });
    }
    Ok(())
}

pub unsafe fn post_coherence_command(services: &Services, call: outboardPostCoherenceCommand) -> CudaResult {
    // SAFETY: the command and its input are part of the request, and the client names only mapped memory.
    unsafe { services.coherence.execute(&read_command(call.command)?, call.input.0) };
    Ok(())
}

pub unsafe fn run_coherence_command(services: &Services, call: outboardRunCoherenceCommand) -> CudaResult {
    // SAFETY: the command and its outputs are part of the request, and the client names only mapped memory.
    unsafe {
        let command = read_command(call.command)?;
        let copy_by_dma = |context| {
            let sequence =
                services.coherence.execute(&Command { operation: Operation::Unwatch, ..command }, call.output.0);
            services.managed_copier.copy(context, &command).ok().map(|()| sequence)
        };
        let sequence = ManagedCopier::find_context(&command).and_then(copy_by_dma);
        call.sequence.write(sequence.unwrap_or_else(|| services.coherence.execute(&command, call.output.0)))
    }
}

unsafe fn read_command(bytes: In<CoherenceCommand>) -> CudaResult<Command> {
    // SAFETY: guaranteed by the caller.
    Command::try_read_from_bytes(unsafe { bytes.read() }?.as_bytes()).map_err(|_| Status::INVALID_VALUE)
}

pub unsafe fn map_registered_pages(
    services: &Services,
    outboardMapPages { address, len }: outboardMapPages,
) -> CudaResult {
    services.registered_pages.map(cover_pages(&(address..address + len)), services.connection.window)
}
