//! The helper daemon in the guest. Only root can open a device's memory, so the helper opens a slice for each process
//! that connects, and passes it the descriptor.

use std::{
    collections::VecDeque,
    ffi::CStr,
    fs::{self, File, OpenOptions, Permissions},
    io::{self, Read},
    os::{
        fd::{AsFd, AsRawFd, FromRawFd},
        unix::{fs::PermissionsExt, net::UnixListener},
    },
    path::{Path, PathBuf},
};

use nix::{NixPath, errno::Errno};

use super::layout::{HELPER_SOCKET, SLICE_SIZE};
use crate::os::{descriptor_passing::send_descriptors, mapping::Mapping};

const PCI_DEVICES: &str = "/sys/bus/pci/devices";
/// The sysfs attributes that identify an ivshmem device.
const IVSHMEM_IDS: [(&str, &str); 2] = [("vendor", "0x1af4"), ("device", "0x1110")];

/// Serves this guest's slices until an error occurs. Returns `Ok` immediately if the guest has none.
pub fn serve_slices() -> io::Result<()> {
    let mut slice_paths = Vec::new();
    for entry in fs::read_dir(PCI_DEVICES).map_err(add_path_context(PCI_DEVICES.as_ref()))? {
        let device = entry?.path();
        let has_id = |(name, id)| fs::read_to_string(device.join(name)).is_ok_and(|text| text.trim() == id);
        // The size distinguishes a slice from an ivshmem device that has another purpose.
        let memory_path = device.join("resource2");
        let has_slice_size = memory_path.metadata().is_ok_and(|metadata| metadata.len() == SLICE_SIZE as u64);
        if has_slice_size && IVSHMEM_IDS.into_iter().all(has_id) {
            let enable_path = device.join("enable");
            fs::write(&enable_path, "1").map_err(add_path_context(&enable_path))?;
            slice_paths.push(memory_path);
        }
    }
    if slice_paths.is_empty() { Ok(()) } else { Helper::new(HELPER_SOCKET.as_ref(), slice_paths)?.run() }
}

fn add_path_context(path: &Path) -> impl Fn(io::Error) -> io::Error {
    move |error| io::Error::new(error.kind(), format!("cannot use {}: {error}", path.display()))
}

struct Slice {
    watch_descriptor: i32,
    path: PathBuf,
}

pub(crate) struct Helper {
    listener: UnixListener,
    /// Reports when a slice's last descriptor and mapping are gone. The process that holds it cannot forge that event.
    inotify: File,
    free: VecDeque<Slice>,
    in_use: Vec<Slice>,
}

impl Helper {
    pub fn new(socket_path: &Path, slice_paths: Vec<PathBuf>) -> io::Result<Self> {
        // SAFETY: the descriptor is new, so nothing else owns it.
        let inotify =
            unsafe { File::from_raw_fd(Errno::result(libc::inotify_init1(libc::IN_CLOEXEC | libc::IN_NONBLOCK))?) };
        let watch_slice = |path: PathBuf| {
            // SAFETY: `name` is a C string.
            let add_watch = |name: &CStr| unsafe {
                libc::inotify_add_watch(inotify.as_raw_fd(), name.as_ptr(), libc::IN_CLOSE_WRITE)
            };
            Ok(Slice { watch_descriptor: Errno::result(path.with_nix_path(add_watch)?)?, path })
        };
        let free = slice_paths.into_iter().map(watch_slice).collect::<io::Result<_>>()?;
        let listener = bind_public_socket(socket_path).map_err(add_path_context(socket_path))?;
        Ok(Self { listener, inotify, free, in_use: Vec::new() })
    }

    pub fn run(mut self) -> io::Result<()> {
        loop {
            let (client, _) = self.listener.accept()?;
            let slice = self.allocate_slice()?;
            // If the client has exited, closing `slice` here frees it again.
            let _ = send_descriptors(client.as_fd(), &[0], slice.as_ref().map(File::as_raw_fd).as_slice());
        }
    }

    /// Opens and zeroes the slice that has been free for longest. Returns `None` if all are in use.
    fn allocate_slice(&mut self) -> io::Result<Option<File>> {
        // An event for a watched file has no name, and starts with the watch descriptor.
        let mut event = [0; size_of::<libc::inotify_event>()];
        while self.inotify.read_exact(&mut event).is_ok() {
            let is_released = |slice: &mut Slice| event.starts_with(&slice.watch_descriptor.to_ne_bytes());
            self.free.extend(self.in_use.extract_if(.., is_released));
        }
        while let Some(slice) = self.free.pop_front() {
            let path = &slice.path;
            let file = OpenOptions::new().read(true).write(true).open(path).map_err(add_path_context(path))?;
            // The lock follows the descriptor, so a restarted helper can tell which slices are still in use.
            let is_free = file.try_lock().is_ok();
            if is_free {
                let memory = Mapping::new(SLICE_SIZE, Some((file.as_fd(), 0))).map_err(add_path_context(path))?;
                // SAFETY: the mapping has `SLICE_SIZE` bytes, and no process in this guest is using the slice.
                unsafe { memory.start().write_bytes(0, SLICE_SIZE) };
            }
            self.in_use.push(slice);
            if is_free {
                return Ok(Some(file));
            }
        }
        Ok(None)
    }
}

/// Binds a Unix socket at `path` that every user can connect to.
fn bind_public_socket(path: &Path) -> io::Result<UnixListener> {
    fs::create_dir_all(path.with_file_name(""))?;
    // A previous helper may have left its socket file.
    let _ = fs::remove_file(path);
    let listener = UnixListener::bind(path)?;
    fs::set_permissions(path, Permissions::from_mode(0o666))?;
    Ok(listener)
}
