//! Keeps other processes from duplicating this worker's objects in the kernel driver, such as its GPU memory.
//!
//! For CUDA IPC, `libcuda` sets a share policy on its objects, and an importer duplicates one by its handle, which can be
//! guessed. A policy by user would not separate tenants either, because the driver records the user in `cuInit`, when
//! all workers have the same one. So each policy is narrowed to this process. When the driver denies a duplication, the
//! importer asks the owner to share that object with it, and tries again.

use std::{
    collections::BTreeMap,
    ffi::{c_int, c_ulong, c_void},
    sync::{Arc, OnceLock},
};

use parking_lot::Mutex;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{
    channels,
    ioctl::{self, CONTROL_REQUEST, ControlParameters, IoctlFunction},
};

// These and the structures below are from nv_escape.h, nvos.h, rs_access.h and ctrl0000client.h in NVIDIA's open kernel
// modules.
const DUPLICATE_REQUEST: c_ulong = nix::request_code_readwrite!(b'F', 0x34, size_of::<DuplicateParameters>());
const SHARE_REQUEST: c_ulong = nix::request_code_readwrite!(b'F', 0x35, size_of::<ShareParameters>());
const SET_INHERITED_POLICY_COMMAND: u32 = 0xd04;
const SHARE_OBJECT_COMMAND: u32 = 0xd06;
const INSUFFICIENT_PERMISSIONS: u32 = 0x1b;
const DUPLICATE_RIGHT: u32 = 1;
const SHARE_WITH_NONE: u16 = 0;
const SHARE_WITH_CLIENT: u16 = 3;
const SHARE_WITH_PROCESS: u16 = 4;
const REVOKE_ACTION: u8 = 1;
const REQUIRE_ACTION: u8 = 2;
const COMPOSE_ACTION: u8 = 4;

#[derive(Clone, Copy)]
#[repr(C)]
struct SharePolicy {
    target: u32,
    rights: u32,
    kind: u16,
    action: u8,
}

#[repr(C)]
struct ShareParameters {
    client: u32,
    object: u32,
    policy: SharePolicy,
    status: u32,
}

#[derive(Default)]
#[repr(C)]
struct DuplicateParameters {
    client: u32,
    parent: u32,
    object: u32,
    source_client: u32,
    source_object: u32,
    flags: u32,
    status: u32,
}

/// A *client* is the driver's handle for a set of objects. It is unique on the machine.
#[derive(Clone, Copy, Debug, Default, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct Grant {
    pub owner_client: u32,
    pub object: u32,
    pub importer_client: u32,
}

/// The workers that may use this worker's objects, and whose objects it may use.
pub trait Peers: Send + Sync {
    /// Makes the peers send their requests for the objects of `client` to this worker.
    fn publish_client(&self, client: u32);
    /// Returns once the owner has handled `grant`, or cannot be reached.
    fn request_grant(&self, grant: Grant);
}

pub struct ObjectSharing {
    call_kernel: IoctlFunction,
    /// The descriptor of each client that has had a policy narrowed.
    clients: Mutex<BTreeMap<u32, c_int>>,
    peers: OnceLock<Arc<dyn Peers>>,
}

/// It is global because the interposed `ioctl` is.
pub static OBJECT_SHARING: ObjectSharing = ObjectSharing::new(channels::call_kernel);

/// Must run before the driver is initialized.
pub fn restrict_sharing() -> anyhow::Result<()> {
    // SAFETY: the hook receives the arguments of an `ioctl`.
    ioctl::set_hook(|fd, request, argument| unsafe { OBJECT_SHARING.handle_ioctl(fd, request, argument) })
}

/// Returns the client and the policy of a request that sets one.
///
/// # Safety
/// `argument` is valid for `request`.
unsafe fn find_policy<'a>(request: c_ulong, argument: *mut c_void) -> Option<(u32, &'a mut SharePolicy)> {
    // SAFETY: guaranteed by the caller. A request's code includes the size of its argument.
    unsafe {
        if request == SHARE_REQUEST {
            return argument.cast::<ShareParameters>().as_mut().map(|share| (share.client, &mut share.policy));
        }
        let control = (request == CONTROL_REQUEST).then(|| argument.cast::<ControlParameters>().as_ref())??;
        let policy = match control.command {
            SET_INHERITED_POLICY_COMMAND => control.parameters,
            // The object's handle comes first.
            SHARE_OBJECT_COMMAND => control.parameters.add(1),
            _ => return None,
        };
        Some((control.client, policy.cast::<SharePolicy>().as_mut()?))
    }
}

impl ObjectSharing {
    const fn new(call_kernel: IoctlFunction) -> Self {
        Self { call_kernel, clients: Mutex::new(BTreeMap::new()), peers: OnceLock::new() }
    }

    /// Sets the peers, once the tenant is known.
    pub fn set_peers(&self, peers: Arc<dyn Peers>) {
        self.peers.get_or_init(|| peers);
    }

    pub fn list_clients(&self) -> Vec<u32> {
        self.clients.lock().keys().copied().collect()
    }

    /// Lets the importer duplicate the object. A failure shows when it tries.
    pub fn apply_grant(&self, Grant { owner_client: client, object, importer_client: target }: Grant) {
        let Some(fd) = self.clients.lock().get(&client).copied() else { return };
        let policy = SharePolicy { target, rights: DUPLICATE_RIGHT, kind: SHARE_WITH_CLIENT, action: COMPOSE_ACTION };
        let mut parameters = ShareParameters { client, object, policy, status: 0 };
        // SAFETY: `parameters` is the argument of this request.
        unsafe { (self.call_kernel)(fd, SHARE_REQUEST, (&raw mut parameters).cast()) };
    }

    /// # Safety
    /// `argument` is valid for `request`.
    unsafe fn handle_ioctl(&self, fd: c_int, request: c_ulong, argument: *mut c_void) -> c_int {
        // The kernel ignores the upper half, which a caller may have sign-extended.
        let request = request & c_ulong::from(u32::MAX);
        // SAFETY: guaranteed by the caller.
        unsafe {
            if let Some((client, policy)) = find_policy(request, argument)
                && policy.action & (REVOKE_ACTION | REQUIRE_ACTION) == 0
                && ![SHARE_WITH_NONE, SHARE_WITH_CLIENT, SHARE_WITH_PROCESS].contains(&policy.kind)
            {
                policy.kind = SHARE_WITH_PROCESS;
                let is_new = self.clients.lock().insert(client, fd).is_none();
                self.peers.get().filter(|_| is_new).inspect(|peers| peers.publish_client(client));
            }
            let result = (self.call_kernel)(fd, request, argument);
            if request == DUPLICATE_REQUEST
                && let Some(duplicate) = argument.cast::<DuplicateParameters>().as_ref()
                && duplicate.status == INSUFFICIENT_PERMISSIONS
                && let Some(peers) = self.peers.get()
            {
                let DuplicateParameters { client, source_client, source_object, .. } = *duplicate;
                peers.request_grant(Grant {
                    owner_client: source_client,
                    object: source_object,
                    importer_client: client,
                });
                return (self.call_kernel)(fd, request, argument);
            }
            result
        }
    }
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use super::*;

    const SHARE_WITH_ALL: SharePolicy = SharePolicy { target: 0, rights: DUPLICATE_RIGHT, kind: 1, action: 0 };

    thread_local! {
        static POLICIES: RefCell<Vec<SharePolicy>> = RefCell::default();
    }

    /// A driver with one object, which only other processes duplicate.
    unsafe fn call_mock_kernel(_: c_int, request: c_ulong, argument: *mut c_void) -> c_int {
        // SAFETY: the tests pass the argument of `request`.
        POLICIES.with_borrow_mut(|policies| unsafe {
            policies.extend(find_policy(request, argument).map(|(_, policy)| *policy));
            if request == DUPLICATE_REQUEST {
                let duplicate = &mut *argument.cast::<DuplicateParameters>();
                let is_match = |policy: &SharePolicy| {
                    policy.kind == SHARE_WITH_ALL.kind
                        || (policy.kind, policy.target) == (SHARE_WITH_CLIENT, duplicate.client)
                };
                duplicate.status = if policies.iter().any(is_match) { 0 } else { INSUFFICIENT_PERMISSIONS };
            }
        });
        0
    }

    impl Peers for ObjectSharing {
        fn publish_client(&self, _: u32) {}

        fn request_grant(&self, grant: Grant) {
            self.apply_grant(grant);
        }
    }

    fn send_request<T>(sharing: &ObjectSharing, request: c_ulong, mut parameters: T) -> T {
        // SAFETY: the tests pass the argument of `request`.
        unsafe { sharing.handle_ioctl(3, request, (&raw mut parameters).cast()) };
        parameters
    }

    #[test]
    fn request_codes_match_driver() {
        assert_eq!([CONTROL_REQUEST, DUPLICATE_REQUEST, SHARE_REQUEST], [0xc020_462a, 0xc01c_4634, 0xc018_4635]);
    }

    #[test]
    fn only_peers_can_duplicate_shared_object() {
        let owner = Arc::new(ObjectSharing::new(call_mock_kernel));
        send_request(
            &owner,
            SHARE_REQUEST,
            ShareParameters { client: 1, object: 9, policy: SHARE_WITH_ALL, status: 0 },
        );
        let mut share = ShareParameters { client: 0, object: 9, policy: SHARE_WITH_ALL, status: 0 };
        for (command, offset) in [(SET_INHERITED_POLICY_COMMAND, 2), (SHARE_OBJECT_COMMAND, 1)] {
            share.policy = SHARE_WITH_ALL;
            let parameters = (&raw mut share).cast::<u32>().wrapping_add(offset);
            let control =
                ControlParameters { client: 1, object: 1, command, flags: 0, parameters, parameters_len: 0, status: 0 };
            send_request(&owner, CONTROL_REQUEST, control);
        }
        let duplicate_object = |client, peers: Arc<dyn Peers>| {
            let importer = ObjectSharing::new(call_mock_kernel);
            importer.set_peers(peers);
            let parameters = DuplicateParameters { client, source_client: 1, source_object: 9, ..Default::default() };
            send_request(&importer, DUPLICATE_REQUEST, parameters).status
        };
        assert_eq!(duplicate_object(2, owner), 0);
        assert_eq!(duplicate_object(3, Arc::new(ObjectSharing::new(call_mock_kernel))), INSUFFICIENT_PERMISSIONS);
    }
}
