//! Contexts.

use super::prelude::*;

crate::call::calls! { context_calls:
    200 blocking cuDevicePrimaryCtxRetain @7000 (context: Out<Context>, device: Device) [UNORDERED] => primary_context::retain;
    201 blocking cuDevicePrimaryCtxRelease_v2 @11000 | cuDevicePrimaryCtxRelease @7000 (device: Device) [SYNC] => primary_context::release;
    202 blocking cuDevicePrimaryCtxReset_v2 @11000 (device: Device) [SYNC] => primary_context::reset;
    203 blocking cuDevicePrimaryCtxReset @7000 (device: Device) [SYNC] => primary_context::reset_v1;
    204 blocking cuDevicePrimaryCtxSetFlags_v2 @11000 (device: Device, flags: u32) [INVALIDATES_CACHE] => primary_context::set_flags;
    246 blocking cuDevicePrimaryCtxSetFlags @7000 (device: Device, flags: u32) [INVALIDATES_CACHE] => primary_context::set_flags_v1;
    205 local cuDevicePrimaryCtxGetState @7000 (device: Device, flags: Out<u32>, active: Out<i32>) [UNORDERED] => primary_context::get_state;
    206 blocking cuCtxCreate_v2 @3020 (context: Out<Context>, flags: u32, device: Device) [UNORDERED] => context::create_v2;
    207 blocking cuCtxCreate_v3 @11040 (context: Out<Context>, affinities: In<[u32; 2]> = count.max(0), count: i32, flags: u32, device: Device) [UNORDERED] => context::create_v3;
    208 blocking cuCtxCreate_v4 @12050 (context: Out<Context>, parameters: Nested<ContextParams>, flags: u32, device: Device) [UNORDERED] => context::create_v4;
    209 blocking cuCtxDestroy_v2 @4000 | cuCtxDestroy @2000 (context: Context) [SYNC] => context::destroy;
    210 local cuCtxPushCurrent_v2 @4000 | cuCtxPushCurrent @2000 (context: Context) => context::push_current;
    211 local cuCtxPopCurrent_v2 @4000 | cuCtxPopCurrent @2000 (context: Out<Context>) => context::pop_current;
    212 local cuCtxSetCurrent @4000 (context: Context) => context::set_current;
    213 local cuCtxGetCurrent @4000 (context: Out<Context>) => context::get_current;
    214 local cuCtxGetDevice @2000 (device: Out<Device>) [UNORDERED] => context::get_current_device;
    215 local cuCtxGetDevice_v2 @13000 (device: Out<Device>, context: Context) [UNORDERED] => context::get_device;
    216 blocking cuCtxSynchronize @2000 () [SYNC];
    217 blocking cuCtxSynchronize_v2 @13000 (context: Context) [SYNC] => context::synchronize;
    218 cached cuCtxGetId @12000 (context: Context, id: Out<u64>);
    219 cached cuCtxGetFlags @7000 (flags: Out<u32>);
    220 blocking cuCtxSetFlags @12010 (flags: u32) [INVALIDATES_CACHE];
    221 cached cuCtxGetLimit @3010 (value: Out<usize>, limit: Enum) => context::get_limit;
    222 blocking cuCtxSetLimit @3010 (limit: Enum, value: usize) [INVALIDATES_CACHE];
    223 cached cuCtxGetCacheConfig @3020 (config: Out<Enum>);
    224 blocking cuCtxSetCacheConfig @3020 (config: Enum) [INVALIDATES_CACHE];
    225 cached cuCtxGetSharedMemConfig @4020 (config: Out<Enum>);
    226 blocking cuCtxSetSharedMemConfig @4020 (config: Enum) [INVALIDATES_CACHE];
    227 cached cuCtxGetApiVersion @3020 (context: Context, version: Out<u32>);
    228 cached cuCtxGetStreamPriorityRange @5050 (least: Out<i32>, greatest: Out<i32>);
    229 blocking cuCtxResetPersistingL2Cache @11000 ();
    230 cached cuCtxGetExecAffinity @11040 (affinity: Out<[u32; 2]>, kind: Enum);
    231 blocking cuCtxEnablePeerAccess @4000 (peer: Context, flags: u32) [INVALIDATES_CACHE] => context::enable_peer_access;
    232 blocking cuCtxDisablePeerAccess @4000 (peer: Context) [INVALIDATES_CACHE] => context::disable_peer_access;
    233 blocking cuCtxRecordEvent @12050 (context: Context, event: Handle) => event::use_in_context;
    234 blocking cuCtxWaitEvent @12050 (context: Context, event: Handle) => event::use_in_context;
    235 cached cuCtxGetDevResource @12040 (context: Context, resource: Out<sys::CUdevResource>, kind: Enum);
    236 blocking cuGreenCtxCreate @12040 (green: Out<Handle>, description: Handle, device: Device, flags: u32) [UNORDERED] => primary_context::create_green_context;
    237 blocking cuGreenCtxDestroy @12040 (green: Handle) [SYNC] => primary_context::destroy_green_context;
    238 blocking cuCtxFromGreenCtx @12040 (context: Out<Context>, green: Handle) [UNORDERED];
    239 cached cuGreenCtxGetDevResource @12040 (green: Handle, resource: Out<sys::CUdevResource>, kind: Enum);
    240 cached cuGreenCtxGetId @12090 (green: Handle, id: Out<u64>);
    241 blocking cuGreenCtxRecordEvent @12040 (green: Handle, event: Handle) => event::use_in_context;
    242 blocking cuGreenCtxWaitEvent @12040 (green: Handle, event: Handle) => event::use_in_context;
    243 blocking cuGreenCtxStreamCreate @12050 (stream: Out<Stream>, green: Handle, flags: u32, priority: i32) [UNORDERED];
    244 blocking cuCtxAttach @2000 (context: Out<Context>, flags: u32) => context::attach;
    245 blocking cuCtxDetach @2000 (context: Context) [SYNC] => context::detach;
}
