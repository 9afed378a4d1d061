//! The stateful parts of a worker. None of them knows how requests are decoded or scheduled.

pub mod callbacks;
pub mod coherence;
pub mod gpu_pause;
pub mod ipc_imports;
pub mod managed_copier;
pub mod nvml_view;
pub mod output;
pub mod peer_grants;
pub mod profiler;
pub mod quota;
pub mod registered_pages;
pub mod spare_context;
pub mod swap;
pub mod throttle;

use std::sync::Arc;

use outboard_calls::types::Trampolines;

use self::{
    callbacks::Callbacks, coherence::Coherence, ipc_imports::IpcImports, managed_copier::ManagedCopier,
    nvml_view::NvmlView, profiler::Profiler, quota::Quota, registered_pages::RegisteredPages,
    spare_context::SpareContext, swap::Swap, throttle::Throttle,
};
use crate::{
    connection::Connection,
    daemon::{FdBrokerClient, Tenant},
};

/// Everything that a call handler can use.
pub struct Services {
    pub connection: Arc<Connection>,
    pub tenant: Arc<Tenant>,
    pub broker: Arc<FdBrokerClient>,
    pub callbacks: Callbacks,
    pub coherence: Arc<Coherence>,
    pub ipc_imports: IpcImports,
    pub managed_copier: ManagedCopier,
    pub nvml_view: NvmlView,
    pub profiler: Profiler,
    pub quota: Quota,
    pub registered_pages: RegisteredPages,
    pub spare_context: SpareContext,
    /// `None` unless the lease is swappable.
    pub swap: Option<Arc<Swap>>,
    pub throttle: Arc<Throttle>,
    /// The C entry points that the client passes to the driver in place of its own callbacks.
    pub trampolines: Trampolines,
}

impl Services {
    pub fn new(
        connection: Arc<Connection>,
        tenant: Arc<Tenant>,
        broker: Arc<FdBrokerClient>,
        spare_context: SpareContext,
        trampolines: Trampolines,
    ) -> Self {
        let coherence = Arc::new(Coherence::new(connection.clone()));
        let quota = Quota::new(&tenant);
        Self {
            ipc_imports: IpcImports::default(),
            swap: Swap::new(&tenant, &quota),
            callbacks: Callbacks::new(connection.clone(), coherence.clone()),
            managed_copier: ManagedCopier::default(),
            nvml_view: NvmlView::new(tenant.clone()),
            profiler: Profiler::default(),
            quota,
            registered_pages: RegisteredPages::default(),
            throttle: Arc::new(Throttle::new(tenant.clone())),
            connection,
            tenant,
            broker,
            coherence,
            spare_context,
            trampolines,
        }
    }
}
