//! Resolves page faults by fetching blocks, or by making them writable.

use super::{
    blocks::Access,
    channel::Transport,
    policy,
    region::{MemoryKind, Region},
    state::{Result, State, choose_watch_mode},
    updates::Applied,
    userfault::{Fault, InstallMode},
};
use crate::{
    geometry::{cover_pages, split_into_blocks},
    wire::WatchMode,
};

impl<T: Transport> State<T> {
    /// Resolves `fault`. If that fails, the faulting thread gets a segmentation fault rather than wrong data.
    pub fn handle_fault(&mut self, fault: Fault) {
        if let Err(error) = self.resolve_fault(fault) {
            log::error!(
                "cannot fetch host memory at {:#x} from the GPU server, so the access faults: {error}",
                fault.address
            );
            self.page_table().revoke(&cover_pages(&(fault.address..fault.address + 1)));
        }
    }

    /// Returns the worker's address of the block for `fault`, if that is a write to managed memory that the GPU may be
    /// using.
    pub fn find_concurrent_write(&self, fault: &Fault) -> Option<usize> {
        let (region, start) = self.blocks.find_by_local(fault.address).filter(|_| fault.is_write && !self.is_idle)?;
        (region.kind == MemoryKind::Managed).then_some(start)
    }

    fn resolve_fault(&mut self, Fault { address, is_write, is_missing, .. }: Fault) -> Result {
        let Some((region, start)) = self.blocks.find_by_local(address) else {
            // This fails only if the memory has been removed meanwhile, which has woken the thread.
            let _ = self.page_table().wake_faulting_thread(address, is_missing);
            return Ok(());
        };
        match self.blocks.get(start).map(|block| block.access) {
            None => self.fetch_for_fault(&region, start, is_write),
            Some(Access::ReadOnly) if !is_missing => {
                let run = self.blocks.plan_write(&region, start);
                self.make_writable(&run, self.should_be_exclusive(&run))
            }
            Some(_) => Ok(self.page_table().wake_faulting_thread(address, is_missing)?),
        }
    }

    fn should_be_exclusive(&self, run: &Region) -> bool {
        self.is_idle && (run.kind == MemoryKind::Managed || run.range.len() > policy::SMALL_RUN_BYTES)
    }

    fn fetch_for_fault(&mut self, region: &Region, start: usize, is_write: bool) -> Result {
        let (run, remainder) = self.blocks.plan_fetch(region, start);
        if !self.is_idle {
            self.blocks.round += 1;
            let victims = self.blocks.take_victims(false);
            if !victims.is_empty() {
                self.write_back(&victims)?;
            }
        }
        let is_exclusive = is_write && self.should_be_exclusive(&run);
        let mode = match (is_write, is_exclusive) {
            (_, true) => InstallMode::Writable,
            (true, false) => InstallMode::ProtectedWithoutWake,
            (false, false) => InstallMode::Protected,
        };
        self.fetch_run(&run, start, mode, !self.is_idle)?;
        if self.is_idle && !remainder.range.is_empty() {
            self.read_ahead = Some((remainder, if is_exclusive { mode } else { InstallMode::Protected }));
        }
        if is_write && !is_exclusive {
            self.make_writable(&run, false)?;
        }
        self.apply_updates().map(drop)
    }

    pub fn has_read_ahead(&self) -> bool {
        self.read_ahead.is_some()
    }

    /// Fetches one more run of a large window, while the program works on the previous one.
    pub fn read_ahead(&mut self) -> Result {
        let Some((window, mode)) = self.read_ahead.take() else { return Ok(()) };
        let Some(run) = self.blocks.list_absent_runs(&window).into_iter().next() else { return Ok(()) };
        self.fetch_run(&run, run.range.start, mode, false)?;
        self.read_ahead = Some((window.slice(run.range.end..window.range.end), mode));
        Ok(())
    }

    fn fetch_run(&mut self, run: &Region, fault_start: usize, install_mode: InstallMode, is_watched: bool) -> Result {
        let mode = if is_watched { choose_watch_mode(run) } else { WatchMode::Unwatched };
        let snapshot = loop {
            let snapshot = self.channel.read(&run.range, mode)?;
            // The run may hold a flag, so the data that was written before it becomes visible first.
            self.channel.0.wait_for_downloads();
            if self.apply_updates_through(snapshot.sequence)? != Applied::PastLimit {
                break snapshot;
            }
        };
        let userfault = &self.page_table().userfault;
        self.channel.receive(&snapshot, |chunk, source| {
            let pages = run.local + chunk.start..run.local + chunk.end;
            Ok(userfault.install(&pages, source, install_mode)?)
        })?;
        let access = if install_mode == InstallMode::Writable { Access::Exclusive } else { Access::ReadOnly };
        self.insert_run(run, fault_start, access, is_watched);
        Ok(())
    }

    /// Makes all of `region` resident. Returns the start of each block that it fetched, which the worker does not watch.
    pub fn fetch_absent(&mut self, region: &Region) -> Result<Vec<usize>> {
        let mut starts = Vec::new();
        for run in self.blocks.list_absent_runs(region) {
            if !self.page_table().is_still_mapped(&run.to_local_pages(&run.range), run.kind) {
                continue;
            }
            self.fetch_run(&run, run.range.start, InstallMode::Protected, false)?;
            starts.extend(split_into_blocks(run.range).map(|block| block.start));
        }
        Ok(starts)
    }
}
