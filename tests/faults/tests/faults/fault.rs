//! The kinds of fault.

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    ResetAllSockets,
    ResetOneSocket,
    PacketLoss {
        percent: u8,
        duration_ms: u64,
    },
    /// Interrupts both TCP and RDMA.
    Outage {
        duration_ms: u64,
    },
    ResetDuringOutage {
        duration_ms: u64,
    },
    /// Resets all sockets while the program waits for a page of managed memory.
    ResetDuringPageFetch,
    /// Interrupts only RDMA.
    FabricOutage {
        duration_ms: u64,
    },
    /// Interrupts RDMA until the program has made progress over TCP.
    FabricOutageUntilFallback,
    /// Resets all sockets and waits for progress. A client that had fallen back to TCP returns to RDMA.
    ResetAndRecover,
    PermanentOutage,
    /// Also resets the client's sockets, so that it has to reconnect while the daemon is down.
    KillDaemon {
        downtime_ms: u64,
    },
    KillWorker,
    KillClient,
}

impl Fault {
    pub fn generate(rng: &mut fastrand::Rng, max_outage_ms: u64) -> Self {
        match rng.u8(..100) {
            ..15 => Self::ResetAllSockets,
            15..20 => Self::ResetDuringPageFetch,
            20..35 => Self::ResetOneSocket,
            35..47 => Self::PacketLoss { percent: rng.u8(1..20), duration_ms: rng.u64(100..600) },
            47..55 => Self::Outage { duration_ms: rng.u64(50..600) },
            55..58 => Self::Outage { duration_ms: rng.u64(..max_outage_ms) },
            58..66 => Self::ResetDuringOutage { duration_ms: rng.u64(50..600) },
            66..73 => Self::FabricOutage { duration_ms: rng.u64(1..300) },
            73..76 => Self::FabricOutageUntilFallback,
            76..84 => Self::KillDaemon { downtime_ms: rng.u64(..300) },
            84..92 => Self::KillWorker,
            _ => Self::KillClient,
        }
    }

    pub fn is_fatal(self) -> bool {
        matches!(self, Self::PermanentOutage | Self::KillWorker | Self::KillClient)
    }

    pub fn needs_rdma(self) -> bool {
        matches!(self, Self::FabricOutage { .. } | Self::FabricOutageUntilFallback | Self::ResetAndRecover)
    }
}
