//! Adapters, their ports and registered memory.

use std::{ops::Range, os::fd::RawFd, ptr, sync::Arc};

use ibverbs::GidEntry;
use ibverbs_sys::*;

use crate::{
    descriptor::WatchedDescriptor,
    error::{Error, get_errno},
    handle::Handle,
    library::{Library, load_library},
};

const MAX_GID_ENTRIES: usize = 1024;
/// Regions of at least this size have relaxed PCIe ordering, without which adapters stay below line rate on many
/// machines. A write to one can pass earlier writes, so memory that the CPU or GPU polls must be in a smaller region.
pub const MIN_RELAXED_REGION_BYTES: usize = 1 << 20;

/// The adapters that were present when the list was loaded.
pub struct DeviceList {
    library: Library,
    list: Handle<*mut ibv_device>,
}

impl DeviceList {
    /// Lists the adapters, which also loads their providers. Fails if there is none.
    pub fn load() -> Result<Self, Error> {
        let library = load_library()?;
        // SAFETY: the count parameter is optional, since the list is null-terminated.
        let list = unsafe { ibv_get_device_list(ptr::null_mut()) };
        let devices = (!list.is_null()).then(|| Self { library, list: Handle(list) });
        devices.filter(|devices| devices.names().next().is_some()).ok_or(Error::NoDevice)
    }

    fn entries(&self) -> impl Iterator<Item = (&str, *mut ibv_device)> {
        // SAFETY: the list is null-terminated, and keeps its devices alive.
        (0..).map_while(|index| unsafe {
            let device = &*self.list.0.add(index);
            let name = (!device.is_null()).then(|| ibverbs::Device::from(device).name())?;
            Some((name.unwrap_or_default().to_str().unwrap_or_default(), *device))
        })
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.entries().map(|(name, _)| name)
    }

    pub fn open(&self, name: &str) -> Result<Arc<Device>, Error> {
        let library = self.library;
        let (_, device) = self.entries().find(|(entry_name, _)| *entry_name == name).ok_or(Error::NoDevice)?;
        let make_error = |verb| Error::Verb { verb, device: name.into(), errno: get_errno() };
        // SAFETY: `device` is from this list, and each result is checked before it is used.
        unsafe {
            let context = ibv_open_device(device);
            if context.is_null() {
                return Err(make_error("ibv_open_device"));
            }
            let protection_domain = ibv_alloc_pd(context);
            if protection_domain.is_null() {
                let error = make_error("ibv_alloc_pd");
                ibv_close_device(context);
                return Err(error);
            }
            let command_descriptor = WatchedDescriptor::new((*context).cmd_fd);
            let (context, protection_domain) = (Handle(context), Handle(protection_domain));
            Ok(Arc::new(Device { library, name: name.into(), context, protection_domain, command_descriptor }))
        }
    }
}

impl Drop for DeviceList {
    fn drop(&mut self) {
        // SAFETY: `self` owns the list. Open devices stay valid after it is freed.
        unsafe { ibv_free_device_list(self.list.0) };
    }
}

/// An open adapter with its own protection domain, so that its queue pairs can access only its own regions.
pub struct Device {
    library: Library,
    pub(crate) name: String,
    pub(crate) context: Handle<ibv_context>,
    pub(crate) protection_domain: Handle<ibv_pd>,
    pub(crate) command_descriptor: WatchedDescriptor,
}

/// The access flags of a region. Local reads are always allowed, and all but `LocalRead` allow local writes.
#[derive(Clone, Copy, Debug)]
pub enum Access {
    LocalRead,
    LocalWrite,
    RemoteRead,
    RemoteWrite,
    RemoteReadWrite,
}

impl Access {
    /// `ibv_reg_mr_iova2` drops the flag for relaxed ordering if the kernel lacks it.
    fn to_flags(self, region_bytes: usize) -> ibv_access_flags {
        use ibv_access_flags as Flags;
        let local = Flags::IBV_ACCESS_LOCAL_WRITE;
        let flags = match self {
            Self::LocalRead => Flags(0),
            Self::LocalWrite => local,
            Self::RemoteRead => local | Flags::IBV_ACCESS_REMOTE_READ,
            Self::RemoteWrite => local | Flags::IBV_ACCESS_REMOTE_WRITE,
            Self::RemoteReadWrite => local | Flags::IBV_ACCESS_REMOTE_READ | Flags::IBV_ACCESS_REMOTE_WRITE,
        };
        if region_bytes >= MIN_RELAXED_REGION_BYTES { flags | Flags::IBV_ACCESS_RELAXED_ORDERING } else { flags }
    }
}

impl Device {
    pub(crate) fn make_error(&self, verb: &'static str, errno: i32) -> Error {
        Error::Verb { verb, device: self.name.clone(), errno }
    }

    /// Checks the result of a verb that returns an error number.
    pub(crate) fn check_status(&self, verb: &'static str, status: i32) -> Result<(), Error> {
        if status == 0 { Ok(()) } else { Err(self.make_error(verb, status)) }
    }

    /// Checks the result of a verb that returns an object, or null with `errno` set.
    pub(crate) fn check_pointer<T>(&self, verb: &'static str, object: *mut T) -> Result<Handle<T>, Error> {
        if object.is_null() { Err(self.make_error(verb, get_errno())) } else { Ok(Handle(object)) }
    }

    /// Fails if the program has closed the device's descriptor.
    pub(crate) fn check_open(&self, verb: &'static str) -> Result<(), Error> {
        if self.command_descriptor.is_intact() { Ok(()) } else { Err(self.make_error(verb, libc::EBADF)) }
    }

    pub(crate) fn context(&self) -> &ibv_context {
        // SAFETY: the context is open, and the fields that are read never change.
        unsafe { &*self.context.0 }
    }

    /// The descriptor that keeps the kernel's device context open.
    pub fn descriptor(&self) -> RawFd {
        self.context().cmd_fd
    }

    /// Whether a forked child gets a copy of registered pages. Otherwise they are unmapped in the child.
    pub fn copies_on_fork(&self) -> bool {
        self.library.copies_on_fork
    }

    /// Returns the GID table entries of all ports.
    pub fn query_gids(&self) -> Result<Vec<GidEntry>, Error> {
        let mut table = vec![ibv_gid_entry::default(); MAX_GID_ENTRIES];
        let entry_size = size_of::<ibv_gid_entry>();
        // SAFETY: `table` has `MAX_GID_ENTRIES` entries of `entry_size` bytes.
        let count = unsafe { _ibv_query_gid_table(self.context.0, table.as_mut_ptr(), MAX_GID_ENTRIES, 0, entry_size) };
        let to_error = |_| self.make_error("ibv_query_gid_table", i32::try_from(-count).unwrap_or(0));
        table.truncate(usize::try_from(count).map_err(to_error)?);
        Ok(table.into_iter().map(GidEntry::from).collect())
    }

    pub fn query_port(&self, port: u8) -> Result<ibv_port_attr, Error> {
        let mut attributes = ibv_port_attr::default();
        // SAFETY: the output pointer refers to a local variable.
        let status = unsafe { ibv_query_port(self.context.0, port, (&raw mut attributes).cast()) };
        self.check_status("ibv_query_port", status).map(|()| attributes)
    }

    /// Returns entry `index` of the partition table of `port`.
    pub fn query_partition_key(&self, port: u8, index: u16) -> Option<u16> {
        let mut key = 0;
        // SAFETY: the output pointer refers to a local variable.
        let status = unsafe { ibv_query_pkey(self.context.0, port, index.into(), &mut key) };
        (status == 0).then(|| u16::from_be(key))
    }

    /// Locks the pages of `range` and registers them with the adapter.
    ///
    /// # Safety
    /// `range` is mapped. Until the region is dropped, the adapter may access it at any time as `access` allows.
    pub unsafe fn register(self: &Arc<Self>, range: Range<usize>, access: Access) -> Result<MemoryRegion, Error> {
        self.check_open("ibv_reg_mr")?;
        let (address, flags) = (range.start as _, access.to_flags(range.len()).0);
        // SAFETY: guaranteed by the caller.
        let region =
            unsafe { ibv_reg_mr_iova2(self.protection_domain.0, address, range.len(), range.start as u64, flags) };
        Ok(MemoryRegion { handle: self.check_pointer("ibv_reg_mr", region)?, device: self.clone() })
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        if !self.command_descriptor.is_intact() {
            return;
        }
        // SAFETY: every object created from this device holds a reference to it, so all have been destroyed.
        unsafe {
            ibv_dealloc_pd(self.protection_domain.0);
            ibv_close_device(self.context.0);
        }
    }
}

/// Registered memory.
pub struct MemoryRegion {
    device: Arc<Device>,
    handle: Handle<ibv_mr>,
}

impl MemoryRegion {
    pub(crate) fn as_raw(&self) -> &ibv_mr {
        // SAFETY: the region is alive, and its fields never change.
        unsafe { &*self.handle.0 }
    }

    pub fn start(&self) -> usize {
        self.as_raw().addr as usize
    }

    /// The key that the peer needs to access the region.
    pub fn remote_key(&self) -> u32 {
        self.as_raw().rkey
    }
}

impl Drop for MemoryRegion {
    fn drop(&mut self) {
        if self.device.command_descriptor.is_intact() {
            // SAFETY: `self` owns the region.
            unsafe { ibv_dereg_mr(self.handle.0) };
        }
    }
}
