//! Selects a call's worker from the roles that the call table gives its arguments.

use outboard_calls::{
    Call, CallInfo, Function, Role, Stream,
    types::{Address, Device, Handle, Location},
};

use crate::{
    call::{call_context::CallContext, localize},
    error::CudaResult,
    multi_worker::libraries,
};

/// The argument that determines a call's worker.
#[derive(Debug, PartialEq, Eq)]
enum RoutingKey {
    Stream(Stream),
    Object(Handle),
    Address(Address),
    Device(Device),
}

/// Yields the role and address of each argument in the call structure at `arguments`.
fn iter_arguments(info: &CallInfo, arguments: *mut u8) -> impl Iterator<Item = (Role, *mut usize)> {
    info.arguments.iter().map(move |argument| (argument.role, arguments.wrapping_add(argument.offset.into()).cast()))
}

/// Reads the field at `offset` of the structure that `argument` points to, unless that pointer is null.
unsafe fn read_field<T>(argument: *mut usize, offset: u8) -> Option<T> {
    (*argument != 0).then(|| ((*argument + usize::from(offset)) as *const T).read_unaligned())
}

/// Yields the routing keys among a call's arguments, in argument order. A `CUkernel` is not one, because every worker
/// can have a copy.
unsafe fn iter_routing_keys(
    info: &CallInfo,
    arguments: *mut u8,
    is_kernel: impl Fn(Function) -> bool,
) -> impl Iterator<Item = RoutingKey> {
    iter_arguments(info, arguments).filter_map(move |(role, argument)| match role {
        Role::Stream => Some(RoutingKey::Stream(Stream(*argument))),
        Role::StreamAt(offset) => Some(RoutingKey::Stream(read_field(argument, offset).unwrap_or_default())),
        Role::Function if is_kernel(Function(*argument)) => None,
        Role::Object | Role::Function => Some(RoutingKey::Object(*argument)),
        Role::Address => Some(RoutingKey::Address(*argument)),
        Role::Device => Some(RoutingKey::Device(*argument.cast())),
        Role::LocationAt(offset) => {
            localize::get_location_device(read_field::<Location>(argument, offset)?).map(RoutingKey::Device)
        }
        Role::Plain | Role::Library | Role::CreatedObject | Role::AccessList => None,
    })
}

/// A stream takes precedence, then the first known object or address, then the first valid device. With none of those,
/// the call stays with the current context's worker.
unsafe fn select_target<'a>(cx: &CallContext<'a>, info: &CallInfo, arguments: *mut u8) -> CallContext<'a> {
    let (workers, mut by_object, mut by_device) = (cx.workers, None, None);
    let find_owner = |handle| workers.find_by_window(handle).zip(Some(handle));
    for key in iter_routing_keys(info, arguments, |function| workers.library_copies.get_library(function).is_some()) {
        match key {
            RoutingKey::Stream(stream) => {
                (by_object, by_device) = (find_owner(stream.0), None);
                break;
            }
            RoutingKey::Object(handle) => by_object = by_object.or_else(|| find_owner(handle)),
            RoutingKey::Address(address) => {
                by_object = by_object.or_else(|| workers.find_by_address(address).zip(Some(address)))
            }
            RoutingKey::Device(device) => by_device = by_device.or_else(|| workers.get_by_device(device).ok()),
        }
    }
    match (by_object, by_device) {
        (Some((worker, object)), _) if worker.index != cx.worker.index => worker
            .find_owning_context(object)
            .map_or_else(|| cx.with_worker(worker), |context| cx.with_context(context)),
        (None, Some(worker)) if worker.index != cx.worker.index => cx.with_worker(worker),
        _ => *cx,
    }
}

/// Returns the context for the call whose argument structure is at `arguments`, and replaces the kernels and libraries
/// in that structure with the selected worker's copies.
#[inline(never)]
pub unsafe fn route_arguments<'a>(
    cx: &CallContext<'a>,
    info: &CallInfo,
    arguments: *mut u8,
) -> CudaResult<CallContext<'a>> {
    let routed = select_target(cx, info, arguments);
    for (role, argument) in iter_arguments(info, arguments) {
        match role {
            Role::Function => *argument = libraries::get_local_kernel(&routed, Function(*argument))?.0,
            Role::Library => *argument = libraries::get_local_library(&routed, *argument)?,
            _ => {}
        }
    }
    Ok(routed)
}

/// Routes `call` as if the application had made it.
pub unsafe fn route_call<'a, C: Call>(cx: &CallContext<'a>, call: &mut C) -> CudaResult<CallContext<'a>> {
    if cx.workers.needs_routing { route_arguments(cx, C::INFO, std::ptr::from_mut(call).cast()) } else { Ok(*cx) }
}

#[cfg(test)]
mod tests {
    use outboard_calls::{
        Out, Raw,
        table::{cuKernelSetCacheConfig, cuLaunchKernelEx, cuMemGetMemPool},
        types::LaunchConfig,
    };

    use super::*;

    const KERNEL: Function = Function(0x40);

    fn list_keys<C: Call>(mut call: C) -> Vec<RoutingKey> {
        // SAFETY: the tests' pointers are null or to their locals.
        unsafe { iter_routing_keys(C::INFO, (&raw mut call).cast(), |function| function == KERNEL) }.collect()
    }

    #[test]
    fn kernel_handle_is_not_a_key() {
        let create_call = |kernel| cuKernelSetCacheConfig { kernel, config: 0, device: 2 };
        assert_eq!(list_keys(create_call(KERNEL)), [RoutingKey::Device(2)]);
        assert_eq!(list_keys(create_call(Function(0x50))), [RoutingKey::Object(0x50), RoutingKey::Device(2)]);
    }

    #[test]
    fn stream_is_read_from_the_launch_config() {
        let attributes = std::ptr::null_mut();
        let mut config =
            LaunchConfig { grid: [1; 3], block: [1; 3], shared: 0, stream: Stream(0x60), attributes, count: 0 };
        let call = cuLaunchKernelEx {
            config: (&mut config).into(),
            function: KERNEL,
            parameters: Raw::NULL,
            extra: Raw::NULL,
        };
        assert_eq!(list_keys(call), [RoutingKey::Stream(Stream(0x60))]);
    }

    #[test]
    fn only_device_locations_are_keys() {
        let list_location_keys = |kind| {
            list_keys(cuMemGetMemPool { pool: Out::NULL, location: (&Location { kind, id: 3 }).into(), kind: 0 })
        };
        assert_eq!(list_location_keys(localize::LOCATION_DEVICE), [RoutingKey::Device(3)]);
        assert_eq!(list_location_keys(localize::LOCATION_DEVICE + 1), []);
    }
}
