//! The request loop of the lease API.

use outboard_identity::Role;
use outboard_protocol::Response;
use outboard_protocol::lease::{
    AcquireResponse, HISTORY_PAGE_SIZE, HistoryPage, HistoryQuery, LeaseRequest, Request, ServerStatus,
};

use super::session::Session;
use crate::leases::QueueEntry;
use crate::refusal::refuse_not_permitted;
use crate::services::Services;

/// What a connection keeps between requests.
#[derive(Default)]
struct ConnectionState {
    queue_entry: Option<QueueEntry>,
    /// All rows of the last history query.
    history: HistoryPage,
}

/// Sends the server's status, and then answers requests until the client closes the connection.
pub async fn serve_lease_requests(mut session: Session, services: &Services) -> anyhow::Result<()> {
    let mut state = ConnectionState::default();
    handle_request(&mut session, &mut state, services, Request::GetStatus).await?;
    while session.wait_for_message().await? {
        let request = session.receive_message().await?;
        if let Err(refusal) = services.validator.validate(&session.credentials) {
            return session.reject(refusal).await;
        }
        if session.credentials.is_lease_key && !matches!(request, Request::GetStatus | Request::Find(_)) {
            let reason = "this key can only run programs under its own lease; use a tenant's identity";
            return session.reject(refuse_not_permitted(reason)).await;
        }
        handle_request(&mut session, &mut state, services, request).await?;
    }
    Ok(())
}

async fn handle_request(
    session: &mut Session,
    state: &mut ConnectionState,
    services: &Services,
    request: Request,
) -> std::io::Result<()> {
    let (Services { leases, drains, programs, status, .. }, peer) = (services, &session.peer.clone());
    let credentials = session.credentials.clone();
    let keys = &credentials.key_fingerprints;
    match request {
        Request::GetStatus => session.send_response(&Ok(status.get_server_status().await)).await,
        Request::Acquire(request) => {
            let response = leases.acquire_leases(peer, keys, &request).await;
            // A client that timed out or was interrupted would never use or release its leases.
            let is_closed = session.is_closed();
            let result = session.send_response(&response).await;
            if let Ok(AcquireResponse::Granted(granted)) = &response
                && (is_closed || result.is_err())
            {
                leases.cancel_grant(granted, "was granted after its client had disconnected");
            }
            result
        }
        Request::Find(holder) => {
            session.send_response(&Ok(leases.find_leases(peer, credentials.get_lease_key(), &holder))).await
        }
        Request::Renew { holder, migration_blocked } => {
            session.send_response(&leases.renew_leases(peer, keys, &holder, migration_blocked)).await
        }
        Request::Release { holder, if_idle } => {
            session.send_response(&leases.release_leases(peer, &holder, if_idle).await).await
        }
        Request::List { after } => session.send_response(&Ok(status.get_usage_page(peer, &after))).await,
        Request::Drain { gpu, seconds, force } => {
            let result = drains.start_drain(peer, gpu, seconds, force).await;
            session.send_response(&get_status_if_ok(services, result).await).await
        }
        Request::ListPrograms { after } => session.send_response(&Ok(programs.get_program_page(peer, after))).await,
        Request::KillProgram { id } => session.send_response(&programs.kill_program(peer, id).await).await,
        Request::Undrain { gpu } => {
            let result = drains.end_drain(peer, &gpu).await;
            session.send_response(&get_status_if_ok(services, result).await).await
        }
        Request::Wait(request) => poll_queue(session, state, services, &request).await,
        Request::AddKey { holder, fingerprint } => {
            session.send_response(&leases.add_key(peer, keys, &holder, &fingerprint).await).await
        }
        Request::SetSuspended { holder, is_suspended } => {
            session.send_response(&leases.set_suspended(peer, &holder, is_suspended).await).await
        }
        Request::ReadHistory { query, offset } => {
            let tenant = (peer.role == Role::Tenant).then(|| peer.name.to_string());
            session.send_response(&read_history(state, services, query, tenant, offset).await).await
        }
        Request::ApproveGrant { tenant, report } => {
            let decide = async {
                leases.quotas.authorize_peer(peer, &tenant)?;
                Ok(leases.quotas.coordinator.decide_grant(&peer.name, &tenant, &report).await)
            };
            session.send_response(&decide.await).await
        }
        Request::ReportQuota { tenant, known_version } => {
            let result = leases.quotas.authorize_peer(peer, &tenant);
            session.send_response(&result.map(|()| leases.quotas.ledger.build_report(&tenant, known_version))).await
        }
        Request::StoreQuotaCounts { tenant, table, returns_differences } => {
            let store_counts = |()| leases.quotas.ledger.store_counts(&tenant, table, returns_differences);
            session.send_response(&leases.quotas.authorize_peer(peer, &tenant).map(store_counts)).await
        }
    }
}

async fn poll_queue(
    session: &mut Session,
    state: &mut ConnectionState,
    services: &Services,
    request: &LeaseRequest,
) -> std::io::Result<()> {
    let entry = match state.queue_entry.take().map_or_else(|| services.leases.join_queue(&session.peer, request), Ok) {
        Ok(entry) => state.queue_entry.insert(entry),
        Err(refusal) => return session.send_response::<()>(&Err(refusal)).await,
    };
    tokio::select! {
        response = entry.poll_status() => session.send_response(&response).await,
        // The entry must leave the queue as soon as its client has disconnected.
        () = session.wait_until_readable() => Ok(()),
    }
}

async fn read_history(
    state: &mut ConnectionState,
    services: &Services,
    query: HistoryQuery,
    tenant: Option<String>,
    offset: usize,
) -> Response<HistoryPage> {
    if offset == 0 {
        state.history = services.recorder.run_query(query, tenant).await?;
    }
    let rows = state.history.rows.iter().skip(offset).take(HISTORY_PAGE_SIZE).cloned().collect();
    Ok(HistoryPage { rows, recorded_since_millis: state.history.recorded_since_millis })
}

async fn get_status_if_ok(services: &Services, result: Response<()>) -> Response<ServerStatus> {
    result?;
    Ok(services.status.get_server_status().await)
}
