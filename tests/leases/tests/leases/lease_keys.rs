//! Keys that are valid for one holder's leases.

use outboard_identity::{Identity, Role, any_node_server_name};
use outboard_lease_tests::Cluster;
use outboard_link::TlsSession;
use outboard_protocol::LinkKind;
use outboard_protocol::handshake::{ClientHello, OpenRequest, OpenResponse, TransportRequest};
use outboard_test_support::wait_until;

/// Returns a cluster in which `own` and `other` hold a GPU each, and the path of a key for `own`.
fn start_cluster() -> (Cluster, String) {
    let cluster = Cluster::start(1, 3, "");
    let path = cluster.temp_path("own.pem").display().to_string();
    for command in ["gpu lease own", "gpu lease other", &format!("gpu key own --out {path}")] {
        cluster.run_cli(command);
    }
    (cluster, path)
}

#[test]
fn key_lasts_as_long_as_its_lease() {
    let (mut cluster, path) = start_cluster();
    cluster.restart_daemon(0);
    let arguments = format!("run --identity {path} --lease own -- ./hold 1");
    cluster.run_cli(&arguments);
    cluster.run_cli("gpu release own");
    cluster.run_cli("gpu lease own");
    cluster.assert_cli_fails(&arguments, "the lease may have ended");
}

#[test]
fn key_grants_nothing_else() {
    let (cluster, path) = start_cluster();
    cluster.assert_cli_fails(&format!("run --identity {path} --lease other -- true"), "other holds no lease");
    cluster.assert_cli_fails(&format!("run --identity {path} -- ./demo"), "valid only for its own lease");
    for command in ["gpu lease new", "gpu renew own", "gpu release other", "gpu leases", "usage"] {
        cluster.assert_cli_fails(&format!("{command} --identity {path}"), "can only run programs");
    }
}

#[test]
fn key_cannot_open_other_lease_by_id() {
    let (cluster, path) = start_cluster();
    let (address, tls) = (
        &cluster.load_servers(Role::Reader).addresses[0],
        Identity::load(path.as_ref()).unwrap().client_config().unwrap(),
    );
    for (_, lease) in cluster.list_leases() {
        let mut session = TlsSession::open(address, &tls, &any_node_server_name()).unwrap();
        let request = OpenRequest { assignment_id: Some(lease.id), ..OpenRequest::default() };
        session.request::<OpenResponse>(&ClientHello::Open(request)).unwrap();
        let result = session.request::<()>(&TransportRequest::Start(LinkKind::Tcp));
        assert_eq!(result.is_ok(), lease.holder == "own", "{result:?}");
    }
}

#[test]
fn revoking_owner_ends_key() {
    let (cluster, path) = start_cluster();
    let mut program = cluster.start_program(&format!("run --identity {path} --lease own"));
    cluster.run_cli(&format!("key revoke {}", cluster.file.keys().tenant_path().display()));
    wait_until("the program to lose its GPU", || !program.can_launch());
    wait_until("the end of the leases", || cluster.list_leases().is_empty());
}
