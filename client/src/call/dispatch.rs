//! Sends a request as its class in the call table specifies: posted, blocking, or answered from the reply cache.

use outboard_calls::{Call, Class, Out};

use crate::{
    call::{call_context::CallContext, kernel_info},
    error::CudaResult,
    rpc::{
        reply_cache::{CacheEpoch, CacheLookup, CacheScope},
        request::Request,
    },
};

#[inline(always)]
pub fn send_by_class(cx: &CallContext, class: Class, request: Request) -> CudaResult {
    match class {
        Class::cached => wait_cached(cx, request),
        Class::posted => cx.post_if(request, true),
        Class::local | Class::blocking => cx.wait(request),
    }
}

/// Makes `call`, which has no `Nested` argument, as its class specifies.
#[inline]
pub unsafe fn forward<C: Call>(cx: &CallContext, call: C) -> CudaResult {
    send_by_class(cx, C::INFO.class, cx.build_request(call)?)
}

/// Like [`CallContext::query`], for a call of class `cached`.
pub unsafe fn query_cached<T: Default, C: Call>(
    cx: &CallContext,
    make_call: impl FnOnce(Out<T>) -> C,
) -> CudaResult<T> {
    let mut value = T::default();
    forward(cx, make_call((&mut value).into()))?;
    Ok(value)
}

/// Answers `request` from the reply cache. On a miss, waits for the worker and caches its reply.
#[inline(never)]
pub fn wait_cached(cx: &CallContext, request: Request) -> CudaResult {
    wait_cached_with_prefetch(cx, request, Vec::new)
}

/// Like [`wait_cached`]. On a miss, the requests from `list_related` share the round trip. Their replies are cached, and
/// their outputs are not delivered.
#[inline]
pub fn wait_cached_with_prefetch<'a>(
    cx: &CallContext,
    mut request: Request<'a>,
    list_related: impl FnOnce() -> Vec<Request<'a>>,
) -> CudaResult {
    if !request.has_valid_handles
        || !request.frame.fits_in_message()
        || cx.context().is_some_and(|context| !context.is_healthy())
    {
        return cx.wait(request);
    }
    match cx.worker.reply_cache.lookup(request.cache_scope, &mut request.frame) {
        CacheLookup::Hit(result) => result,
        CacheLookup::Miss(epoch) => fetch_and_cache(cx, request, list_related(), epoch),
    }
}

fn fetch_and_cache<'a>(
    cx: &CallContext,
    request: Request<'a>,
    mut related: Vec<Request<'a>>,
    epoch: CacheEpoch,
) -> CudaResult {
    // A reply about a kernel is invalidated through the kernel's family, so the kernel must be registered.
    if let CacheScope::Function(function) = request.cache_scope
        && kernel_info::get_kernel(cx, function).map(drop).is_err()
    {
        return cx.wait(request);
    }
    related.push(request);
    let (cache, mut replies) = (&cx.worker.reply_cache, cx.exchange_batch(&mut related)?);
    let (mut request, reply) = related.pop().zip(replies.pop()).expect("the batch ends with the request");
    for (mut other, reply) in related.into_iter().zip(replies) {
        cache.insert(other.cache_scope, &mut other.frame, reply, epoch);
    }
    let result = cx.complete(&request, &reply);
    cache.insert(request.cache_scope, &mut request.frame, reply, epoch);
    result
}
