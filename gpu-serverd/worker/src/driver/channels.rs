//! Pauses this worker's work on the GPU, in the middle of a kernel if necessary. CUDA has no call for that.
//!
//! All work runs on *channels*, which `libcuda` allocates from the kernel driver. This module records their handles, and
//! disables them with an unprivileged control call that affects no other process.

use std::{
    collections::{BTreeMap, BTreeSet},
    ffi::{c_int, c_ulong, c_void},
    sync::Once,
};

use parking_lot::{Mutex, MutexGuard};

use super::ioctl::{self, CONTROL_REQUEST, ControlParameters, IoctlFunction};

// These and the structures below are from nv_escape.h, nvos.h and ctrl2080fifo.h in NVIDIA's open kernel modules.
const FREE_REQUEST: c_ulong = nix::request_code_readwrite!(b'F', 0x29, 16);
const ALLOCATE_REQUEST: c_ulong = nix::request_code_readwrite!(b'F', 0x2b, size_of::<AllocateParameters>());
const DISABLE_CHANNELS_COMMAND: u32 = 0x2080_110b;
const MAX_CHANNELS_PER_CALL: usize = 64;

/// Every request to allocate or free an object starts with this.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct ObjectHandles {
    client: u32,
    parent: u32,
    object: u32,
}

#[derive(Default)]
#[repr(C)]
struct AllocateParameters {
    handles: ObjectHandles,
    class: u32,
    other_fields: [u64; 3],
    status: u32,
}

#[repr(C)]
struct DisableParameters {
    is_disabled: bool,
    channel_count: u32,
    /// With zeros, the call preempts running channels and waits for that.
    options: [u32; 4],
    clients: [u32; MAX_CHANNELS_PER_CALL],
    channels: [u32; MAX_CHANNELS_PER_CALL],
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum ObjectKind {
    Device,
    /// A child of a device, which accepts control calls for it.
    Subdevice,
    /// A child of a device.
    ChannelGroup,
    /// A child of a group.
    Channel,
    /// A child of each channel that runs kernels.
    ComputeEngine,
}

impl ObjectKind {
    fn from_class(class: u32) -> Option<Self> {
        // From Pascal on, the high byte identifies the architecture.
        match class.to_be_bytes() {
            [0, 0, 0x00, 0x80] => Some(Self::Device),
            [0, 0, 0x20, 0x80] => Some(Self::Subdevice),
            [0, 0, 0xa0, 0x6c] => Some(Self::ChannelGroup),
            [0, 0, 0xc0..=0xff, 0x6f] => Some(Self::Channel),
            [0, 0, 0xc0..=0xff, 0xc0] => Some(Self::ComputeEngine),
            _ => None,
        }
    }
}

/// The handles of a client, and of one of its objects.
type ObjectId = (u32, u32);

struct Object {
    kind: ObjectKind,
    parent: u32,
    fd: c_int,
}

#[derive(Default)]
struct ObjectTree(BTreeMap<ObjectId, Object>);

impl ObjectTree {
    /// Iterates over `id` and its ancestors, up to the client.
    fn iter_ancestors(&self, id: ObjectId) -> impl Iterator<Item = ObjectId> {
        std::iter::successors(Some(id), |id| Some((id.0, self.0.get(id)?.parent)))
    }

    fn iter_kind(&self, kind: ObjectKind) -> impl Iterator<Item = ObjectId> {
        self.0.iter().filter(move |(_, object)| object.kind == kind).map(|(&id, _)| id)
    }

    fn find_ancestor(&self, id: ObjectId, kind: ObjectKind) -> Option<ObjectId> {
        self.iter_ancestors(id).find(|id| self.0.get(id).is_some_and(|object| object.kind == kind))
    }

    fn remove_subtree(&mut self, root: ObjectId) {
        if root.0 == root.1 || self.0.contains_key(&root) {
            let is_removed = |&id: &ObjectId| self.iter_ancestors(id).any(|ancestor| ancestor == root);
            let removed: BTreeSet<_> = self.0.keys().copied().filter(is_removed).collect();
            self.0.retain(|id, _| !removed.contains(id));
        }
    }

    /// Returns the channels by the subdevice that controls them.
    fn group_channels(&self) -> BTreeMap<ObjectId, Vec<u32>> {
        let find_device = |id| self.find_ancestor(id, ObjectKind::Device);
        let subdevices: BTreeMap<_, _> =
            self.iter_kind(ObjectKind::Subdevice).map(|id| (find_device(id), id)).collect();
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for channel in self.iter_kind(ObjectKind::Channel) {
            if let Some(&subdevice) = subdevices.get(&find_device(channel)) {
                groups.entry(subdevice).or_default().push(channel.1);
            }
        }
        groups
    }
}

pub struct Channels {
    call_kernel: IoctlFunction,
    /// Locked during a pause, so that no channel appears or disappears.
    objects: Mutex<ObjectTree>,
    failure_logged: Once,
}

/// It is global because the interposed `ioctl` is.
pub static CHANNELS: Channels = Channels::new(ioctl::call_kernel);

/// Makes the system call, and records the objects that it allocates or frees.
///
/// # Safety
/// `argument` is valid for `request`.
pub unsafe fn call_kernel(fd: c_int, request: c_ulong, argument: *mut c_void) -> c_int {
    // SAFETY: guaranteed by the caller.
    unsafe { CHANNELS.handle_ioctl(fd, request, argument) }
}

/// Resumes the work when it is dropped.
pub struct Pause<'a> {
    channels: &'a Channels,
    objects: MutexGuard<'a, ObjectTree>,
}

impl Drop for Pause<'_> {
    fn drop(&mut self) {
        self.channels.set_disabled(&self.objects, false);
    }
}

impl Channels {
    const fn new(call_kernel: IoctlFunction) -> Self {
        Self { call_kernel, objects: Mutex::new(ObjectTree(BTreeMap::new())), failure_logged: Once::new() }
    }

    /// Returns once none of this process's work is running. The caller must make no CUDA call during the pause.
    pub fn pause(&self) -> Pause<'_> {
        let objects = self.objects.lock();
        self.set_disabled(&objects, true);
        Pause { channels: self, objects }
    }

    /// Returns the number of CUDA contexts, each of which has one group of channels that run kernels.
    pub fn count_contexts(&self) -> usize {
        let objects = self.objects.lock();
        let engines = objects.iter_kind(ObjectKind::ComputeEngine);
        engines.map(|id| objects.find_ancestor(id, ObjectKind::ChannelGroup)).collect::<BTreeSet<_>>().len()
    }

    fn set_disabled(&self, objects: &ObjectTree, is_disabled: bool) {
        for (subdevice @ (client, object), channels) in objects.group_channels() {
            for chunk in channels.chunks(MAX_CHANNELS_PER_CALL) {
                let mut parameters = DisableParameters {
                    is_disabled,
                    channel_count: chunk.len().try_into().expect("a chunk is short"),
                    options: [0; 4],
                    clients: [client; _],
                    channels: std::array::from_fn(|index| chunk.get(index).copied().unwrap_or(0)),
                };
                let mut control = ControlParameters {
                    client,
                    object,
                    command: DISABLE_CHANNELS_COMMAND,
                    flags: 0,
                    parameters: (&raw mut parameters).cast(),
                    parameters_len: size_of::<DisableParameters>().try_into().expect("the structure is small"),
                    status: u32::MAX,
                };
                // SAFETY: `control` is the argument of this request.
                unsafe { (self.call_kernel)(objects.0[&subdevice].fd, CONTROL_REQUEST, (&raw mut control).cast()) };
                if control.status != 0 {
                    self.failure_logged.call_once(|| {
                        log::warn!(
                            "the kernel driver cannot pause kernels (status {:#x}), so a flag in host memory may \
                             become visible before its data",
                            control.status
                        );
                    });
                }
            }
        }
    }

    /// # Safety
    /// `argument` is valid for `request`.
    unsafe fn handle_ioctl(&self, fd: c_int, request: c_ulong, argument: *mut c_void) -> c_int {
        // SAFETY: guaranteed by the caller. A request's code includes the size of its argument.
        unsafe {
            if request == FREE_REQUEST
                && let Some(handles) = argument.cast::<ObjectHandles>().as_ref()
            {
                self.objects.lock().remove_subtree((handles.client, handles.object));
            }
            let result = (self.call_kernel)(fd, request, argument);
            if (request, result) == (ALLOCATE_REQUEST, 0)
                && let Some(&AllocateParameters { handles, class, status: 0, .. }) =
                    argument.cast_const().cast::<AllocateParameters>().as_ref()
                && let Some(kind) = ObjectKind::from_class(class)
            {
                let object = Object { kind, parent: handles.parent, fd };
                self.objects.lock().0.insert((handles.client, handles.object), object);
            }
            result
        }
    }
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use super::*;

    const CLIENT: u32 = 1;

    thread_local! {
        /// The subdevice, the new state and the channels of each control call.
        static CALLS: RefCell<Vec<(u32, bool, Vec<u32>)>> = RefCell::default();
    }

    unsafe fn call_mock_kernel(_: c_int, request: c_ulong, argument: *mut c_void) -> c_int {
        if request == CONTROL_REQUEST {
            // SAFETY: only `set_disabled` makes this request.
            let control = unsafe { &mut *argument.cast::<ControlParameters>() };
            // SAFETY: as above.
            let parameters = unsafe { &*control.parameters.cast::<DisableParameters>() };
            let channels = parameters.channels[..parameters.channel_count as usize].to_vec();
            CALLS.with_borrow_mut(|calls| calls.push((control.object, parameters.is_disabled, channels)));
            control.status = 0;
        }
        0
    }

    fn send_request(channels: &Channels, request: c_ulong, (parent, object, class): (u32, u32, u32)) {
        let handles = ObjectHandles { client: CLIENT, parent, object };
        let mut parameters = AllocateParameters { handles, class, ..Default::default() };
        // SAFETY: the structure is large enough for both requests.
        unsafe { channels.handle_ioctl(3, request, (&raw mut parameters).cast()) };
    }

    /// Allocates objects as driver 580 does on two H100s, whose handles start at 10 and 20.
    fn create_contexts() -> Channels {
        let channels = Channels::new(call_mock_kernel);
        for device in [10, 20] {
            send_request(&channels, ALLOCATE_REQUEST, (CLIENT, device, 0x80));
            let children = [(0, 0x2080), (0, 0xa06c), (2, 0xc86f), (3, 0xcbc0), (0, 0xa06c), (5, 0xc86f), (0, 0x40)];
            for ((parent, class), object) in children.into_iter().zip(device + 1..) {
                send_request(&channels, ALLOCATE_REQUEST, (device + parent, object, class));
            }
        }
        channels
    }

    #[test]
    fn layouts_match_driver() {
        assert_eq!([FREE_REQUEST, ALLOCATE_REQUEST], [0xc010_4629, 0xc030_462b]);
        assert_eq!([size_of::<DisableParameters>(), std::mem::offset_of!(DisableParameters, clients)], [536, 24]);
    }

    #[test]
    fn pause_disables_each_device_until_dropped() {
        let channels = create_contexts();
        let list_calls = |is_disabled| [(11, is_disabled, vec![13, 16]), (21, is_disabled, vec![23, 26])];
        let pause = channels.pause();
        assert_eq!(CALLS.take(), list_calls(true));
        drop(pause);
        assert_eq!(CALLS.take(), list_calls(false));
    }

    #[test]
    fn freeing_removes_descendants() {
        let channels = create_contexts();
        let free_object = |object| {
            send_request(&channels, FREE_REQUEST, (0, object, 0));
            (channels.count_contexts(), channels.objects.lock().group_channels().into_values().flatten().collect())
        };
        let expected = [(2, vec![13, 16, 23, 26]), (1, vec![16, 23, 26]), (0, vec![16]), (0, vec![])];
        assert_eq!([17, 12, 20, CLIENT].map(free_object), expected);
    }
}
