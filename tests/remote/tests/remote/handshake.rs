//! Who may open and resume a connection. `tests/faults` interrupts real connections.

use outboard_link::ConnectError;
use outboard_protocol::{
    LinkKind, Secret,
    handshake::{CUDA_WIRE_VERSION, ClientHello, OpenRequest, OpenResponse, TransportRequest, WireVersion},
};
use outboard_remote_tests::Server;
use outboard_test_support::wait_until;

use crate::tls::{load_client_config, make_nvml_request, open_session};

#[test]
fn resume_needs_same_tenant_and_token() {
    let server = Server::start();
    let connect_as = |key_file| open_session(&server, &load_client_config(&server, key_file)).unwrap();
    let (mut control, mut extra_sessions) = (connect_as("tenant.pem"), [(); 2].map(|()| connect_as("tenant.pem")));
    let OpenResponse { token, .. } = control.request(&ClientHello::Open(make_nvml_request())).unwrap();
    extra_sessions.iter_mut().for_each(|session| session.request(&ClientHello::Join { token }).unwrap());
    control.request::<()>(&TransportRequest::Start(LinkKind::Tcp)).unwrap();
    server.find_newest_worker();

    let can_resume = |key_file, token| {
        connect_as(key_file).request::<Option<OpenResponse>>(&ClientHello::Resume { token }).unwrap().is_some()
    };
    assert!(can_resume("tenant.pem", token));
    assert!(!can_resume("admin.pem", token));
    assert!(!can_resume("tenant.pem", Secret::random()));
    drop((control, extra_sessions));
    wait_until("the worker to exit", || !can_resume("tenant.pem", token));
}

#[test]
fn server_refuses_other_wire_version() {
    let server = Server::start();
    let tls = load_client_config(&server, "tenant.pem");
    for (version, remedy) in
        [(CUDA_WIRE_VERSION - 1, "upgrade the Outboard client"), (CUDA_WIRE_VERSION + 1, "upgrade gpu-serverd")]
    {
        let hello = ClientHello::Open(OpenRequest { wire_version: WireVersion(version), ..make_nvml_request() });
        let result = open_session(&server, &tls).unwrap().request::<OpenResponse>(&hello);
        let Err(ConnectError::Refused(refusal)) = result else { panic!("version {version} gave {result:?}") };
        assert!(refusal.status == 803 && refusal.reason.contains(remedy), "{refusal:?}");
    }
}
