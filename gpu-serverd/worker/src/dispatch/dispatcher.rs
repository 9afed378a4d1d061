//! Decodes a request, invokes its call, and sends the reply.

use std::sync::Arc;

use outboard_calls::{
    Status, Stream,
    table::cuStreamSynchronize,
    wire::{ARGUMENTS_OFFSET, RequestHeader, WorkerMessage, flag, notice},
};
use outboard_link::{FlushMode, MessageBuffer};
use outboard_protocol::handshake::Library;

use super::{hook_table::HookTable, internal, ipc_hooks, launch_hooks, nvml_hooks, quota_hooks, swap_hooks};
use crate::{driver, process::exit_with_error, services::Services};

pub struct Dispatcher {
    services: Arc<Services>,
    hooks: HookTable,
}

impl Dispatcher {
    /// Registers the internal calls and the hooks for `library`, which must be loaded.
    pub fn new(services: Arc<Services>, library: Library) -> Self {
        let mut hooks = HookTable::new();
        internal::register_handlers(&mut hooks);
        match library {
            Library::Nvml => nvml_hooks::register_hooks(&mut hooks),
            Library::Cuda => {
                ipc_hooks::register_hooks(&mut hooks);
                launch_hooks::register_hooks(&mut hooks);
                quota_hooks::register_hooks(&mut hooks);
                services.swap.iter().for_each(|swap| swap_hooks::register_hooks(&mut hooks, swap));
            }
        }
        Self { services, hooks }
    }

    pub fn services(&self) -> &Services {
        &self.services
    }

    /// Runs the request in `message` in the calling thread's current context. Exits if the request is malformed.
    pub fn dispatch(&self, message: &mut MessageBuffer) {
        let services = &*self.services;
        let (header, info) = &RequestHeader::relocate(message).unwrap_or_else(|error| exit_with_error(error));
        services.profiler.start_request(header);
        // SAFETY: `relocate` checked that the arguments are present. The client is trusted with their contents.
        let invoked = info.and_then(|info| unsafe {
            self.hooks.invoke(services, header, info, message.as_ptr().add(ARGUMENTS_OFFSET))
        });
        let mut status = invoked.unwrap_or(Status::NOT_SUPPORTED);
        if status == Status::SUCCESS && header.has_flag(flag::THEN_SYNC) {
            // SAFETY: the call takes no pointers.
            status = unsafe { driver::call(cuStreamSynchronize { stream: Stream(header.stream) }) }.into();
        }
        if header.has_flag(flag::SYNC) && status != Status::NOT_READY {
            services.coherence.flush();
        }
        if header.has_flag(flag::REPLY) {
            let detail = if invoked.is_none() { notice::UNIMPLEMENTED } else { 0 };
            let reply = WorkerMessage { kind: notice::REPLY, status, subject: header.thread as usize, detail };
            let mode = if header.has_flag(flag::MORE) { FlushMode::Deferred } else { FlushMode::Immediate };
            services.connection.send(reply, header.get_reply_payload(message), mode);
        } else if status != Status::SUCCESS {
            let failure =
                WorkerMessage { kind: notice::FAILED, status, subject: header.context, detail: header.call.into() };
            services.connection.send(failure, &[], FlushMode::Immediate);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::fs::File;

    use outboard_calls::{Call, table::*, types::Trampolines};
    use zerocopy::IntoBytes;

    use super::*;
    use crate::{
        connection::mock::{SentMessage, new_connection},
        daemon::{FdBrokerClient, Tenant},
        services::spare_context::SpareContext,
    };

    /// Dispatches a call without arguments from thread 3 in context 9. No driver is loaded in unit tests.
    fn dispatch_call(call: u16, flags: u16) -> Vec<SentMessage> {
        let (connection, sent) = new_connection();
        let (tenant, broker) =
            (Tenant::new_for_test("ada", 1), FdBrokerClient::new(File::open("/dev/null").unwrap().into()));
        let services =
            Services::new(connection, tenant, broker.into(), SpareContext::default(), Trampolines::default());
        let mut message = outboard_link::new_message_buffer();
        message
            .extend_from_slice(RequestHeader { call, flags, thread: 3, context: 9, ..Default::default() }.as_bytes());
        Dispatcher::new(services.into(), Library::Cuda).dispatch(&mut message);
        sent.try_iter().collect()
    }

    fn get_only_header(sent: &[SentMessage]) -> (u32, Status, usize, usize) {
        let [(header, _)] = sent else { panic!("expected 1 message, got {}", sent.len()) };
        (header.kind, header.status, header.subject, header.detail)
    }

    #[test]
    fn blocking_call_is_answered() {
        let sent = dispatch_call(outboardFence::INFO.id, flag::REPLY);
        assert_eq!(get_only_header(&sent), (notice::REPLY, Status::SUCCESS, 3, 0));
    }

    #[test]
    fn successful_posted_call_sends_nothing() {
        assert!(dispatch_call(outboardFence::INFO.id, 0).is_empty());
    }

    #[test]
    fn failed_posted_call_is_reported() {
        let id = cuCtxSynchronize::INFO.id;
        assert_eq!(get_only_header(&dispatch_call(id, 0)), (notice::FAILED, Status::NOT_SUPPORTED, 9, id.into()));
    }

    #[test]
    fn unknown_call_is_unimplemented() {
        let sent = dispatch_call(u16::MAX, flag::REPLY);
        assert_eq!(get_only_header(&sent), (notice::REPLY, Status::NOT_SUPPORTED, 3, notice::UNIMPLEMENTED));
    }
}
