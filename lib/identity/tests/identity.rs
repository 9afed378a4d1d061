//! In-memory handshakes between identities, and the key file format.

use std::time::{Duration, SystemTime};

use outboard_identity::*;
use outboard_types::Name;
use rustls::pki_types::ServerName;
use rustls::{ClientConnection, Connection, ServerConnection};

fn parse_name(text: &str) -> Name {
    text.parse().unwrap()
}

/// Returns a new root and the identity of its node `gpu1`.
fn create_root_and_node() -> (Authority, Identity) {
    let root = Authority::generate(&parse_name("lab")).unwrap();
    let node = root.issue(&parse_name("gpu1"), Role::Node).unwrap();
    (root, node)
}

fn transfer_records(sender: &mut Connection, receiver: &mut Connection) -> Result<(), String> {
    let mut bytes = Vec::new();
    while sender.wants_write() {
        sender.write_tls(&mut bytes).unwrap();
    }
    let mut remaining = &bytes[..];
    while !remaining.is_empty() {
        receiver.read_tls(&mut remaining).unwrap();
        receiver.process_new_packets().map_err(|error| describe_tls_error(&error))?;
    }
    Ok(())
}

/// Returns the client as the server authenticates it.
fn run_handshake(client: &Identity, server: &Identity, name: ServerName<'static>) -> Result<Peer, String> {
    let mut client_connection = ClientConnection::new(client.client_config().unwrap(), name).unwrap().into();
    let mut server_connection = ServerConnection::new(server.server_config().unwrap()).unwrap().into();
    for _ in 0..2 {
        transfer_records(&mut client_connection, &mut server_connection)?;
        transfer_records(&mut server_connection, &mut client_connection)?;
    }
    assert_eq!(&Peer::from_connection(&client_connection).unwrap(), server.peer());
    Ok(Peer::from_connection(&server_connection).unwrap())
}

#[track_caller]
fn assert_rejected(client: &Identity, server: &Identity, expected: &str) {
    let message = run_handshake(client, server, any_node_server_name()).unwrap_err();
    assert!(message.contains(expected), "{message}");
}

#[test]
fn handshake_authenticates_holder() {
    let (root, node) = create_root_and_node();
    let holders = Role::ALL.map(|role| Peer::new(parse_name("a"), role));
    for holder in holders.into_iter().chain([Peer::for_vm(parse_name("a"))]) {
        let client = root.issue_for(&holder, SystemTime::now() + VALIDITY).unwrap();
        assert_eq!(run_handshake(&client, &node, any_node_server_name()), Ok(holder));
    }
}

#[test]
fn server_name_selects_one_node() {
    let (root, node) = create_root_and_node();
    let netbooted = root.issue_node_signer().unwrap().issue(&parse_name("gpu2"), Role::Node).unwrap();
    let name = node_server_name(&parse_name("gpu2"));
    assert!(run_handshake(&node, &netbooted, name.clone()).is_ok());
    assert!(run_handshake(&netbooted, &node, name).unwrap_err().contains("another node"));
}

#[test]
fn other_cluster_is_rejected() {
    let ((root, node), (other_root, _)) = (create_root_and_node(), create_root_and_node());
    let foreign = other_root.issue(&parse_name("a"), Role::Admin).unwrap();
    assert_rejected(&foreign, &node, "different clusters");
    // A client that trusts this root passes its own check, so the server's check has to fail.
    assert_rejected(&Identity::from_pem(&(foreign.to_pem() + &root.root_pem())).unwrap(), &node, "different clusters");
}

#[test]
fn expired_certificate_is_rejected() {
    let (root, node) = create_root_and_node();
    let expired = root.issue_until(&parse_name("a"), Role::Admin, SystemTime::now() - Duration::from_secs(60));
    assert_rejected(&expired.unwrap(), &node, "expired");
}

#[test]
fn only_node_can_serve() {
    let (root, _) = create_root_and_node();
    assert!(root.issue(&parse_name("a"), Role::Tenant).unwrap().server_config().is_err());
}

#[test]
fn node_signer_issues_only_nodes() {
    let signer = create_root_and_node().0.issue_node_signer().unwrap();
    assert!(matches!(signer.issue(&parse_name("a"), Role::Admin), Err(Error::NodeSignerOnly("admin"))));
}

#[test]
fn revocation_survives_renewal() {
    let (root, node) = create_root_and_node();
    let tenant = root.issue(&parse_name("a"), Role::Tenant).unwrap();
    let certificate = tenant.certificate().unwrap();
    node.revocations().extend([certificate.fingerprint.to_uppercase()]);
    let chain = root.renew(&certificate, SystemTime::now() + VALIDITY).unwrap();
    assert_rejected(&tenant, &node, "revoked");
    assert_rejected(&tenant.with_renewed_chain(&chain).unwrap(), &node, "revoked");
}

#[test]
fn revoking_signer_revokes_its_nodes() {
    let (root, node) = create_root_and_node();
    let netbooted = root.issue_node_signer().unwrap().issue(&parse_name("gpu2"), Role::Node).unwrap();
    node.revocations().extend([&get_signer_fingerprints(&netbooted.sign(b"").unwrap())[1]]);
    assert_rejected(&netbooted, &node, "revoked");
    assert!(run_handshake(&node, &node, any_node_server_name()).is_ok());
}

#[test]
fn renewal_for_other_key_is_rejected() {
    let (root, node) = create_root_and_node();
    let other = root.issue(&parse_name("gpu1"), Role::Node).unwrap().certificate().unwrap();
    assert!(node.with_renewed_chain(&root.renew(&other, SystemTime::now() + VALIDITY).unwrap()).is_err());
}

#[test]
fn key_file_accepts_crlf() {
    let pem = create_root_and_node().1.to_pem();
    assert_eq!(Identity::from_pem(&pem.replace('\n', "\r\n")).unwrap().peer().role, Role::Node);
}

#[test]
fn invalid_key_file_is_rejected() {
    let (root, node) = create_root_and_node();
    let pem = node.to_pem();
    assert!(Identity::from_pem(&pem.replace("format 1", "format 2")).is_err());
    assert!(Identity::from_pem(&pem[..pem.len() - 40]).is_err());
    assert!(Identity::from_pem(&root.root_pem()).is_err());
    assert!(Authority::from_pem(&pem).is_err());
}

#[test]
fn missing_key_file_error_has_remedy() {
    let message = Identity::load("/nonexistent/admin.pem".as_ref()).unwrap_err().to_string();
    assert!(message.contains("/nonexistent/admin.pem") && message.contains("outboard init"), "{message}");
}

#[test]
fn only_endorsed_root_is_a_successor() {
    let [old_root, new_root, other_root] = [(); 3].map(|()| Authority::generate(&parse_name("lab")).unwrap());
    let issue = |root: &Authority, name| root.issue(&parse_name(name), Role::Node).unwrap();
    let (node, endorsement) = (issue(&old_root, "n"), old_root.endorse_successor(&new_root).unwrap());
    node.verify_endorsed_successor(&issue(&new_root, "n"), &endorsement).unwrap();
    for (successor, endorsement) in [
        (issue(&new_root, "other"), endorsement.clone()),
        (issue(&other_root, "n"), endorsement),
        (issue(&other_root, "n"), other_root.endorse_successor(&other_root).unwrap()),
    ] {
        assert!(node.verify_endorsed_successor(&successor, &endorsement).is_err());
    }
}

#[test]
fn key_file_carries_revocations() {
    let root = Authority::generate(&parse_name("lab")).unwrap();
    let [tenant, node] = [Role::Tenant, Role::Node].map(|role| root.issue(&parse_name("a"), role).unwrap());
    let revoked = [node.certificate().unwrap().fingerprint].into_iter();
    let tenant = Identity::from_pem(&append_revoked_keys(&tenant.to_pem(), revoked)).unwrap();
    assert_rejected(&tenant, &node, "revoked");
}
