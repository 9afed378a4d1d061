//! A program that cannot get a GPU receives a CUDA error, and prints one line with the cause and the remedy.

use std::{
    io::{Read, Write},
    net::TcpListener,
    process::Command,
};

use outboard_identity::Identity;
use outboard_protocol::{
    Response, Secret, encode,
    handshake::{CUDA_WIRE_VERSION, OpenResponse, WireVersion},
};
use outboard_remote_tests::Server;
use outboard_test_support::{get_artifact_path, run_and_capture, run_expecting_success};
use rustls::{ServerConnection, StreamOwned};

/// Asserts that `command` fails with `cuda_error`, and that the client logs one line with all `expected_phrases`.
#[track_caller]
pub fn assert_connect_error(command: &mut Command, cuda_error: &str, expected_phrases: &[&str]) {
    let (_, stderr) = run_and_capture(command).unwrap_err();
    let log: Vec<_> = stderr.lines().filter(|line| line.starts_with("outboard: ")).collect();
    assert!(log.len() == 1 && expected_phrases.iter().all(|phrase| log[0].contains(phrase)), "{stderr}");
    assert!(stderr.contains(&format!(" {cuda_error} ")), "{stderr}");
}

/// Starts a TLS server with the key of `server` that sends `response` on every connection. Returns its address.
fn start_mock_server(server: &Server, response: Vec<u8>) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    let key_path = server.file.keys().node_path(&server.file.config.nodes[0].name);
    let tls = Identity::load(&key_path).unwrap().server_config().unwrap();
    std::thread::spawn(move || {
        for socket in listener.incoming() {
            let mut stream = StreamOwned::new(ServerConnection::new(tls.clone()).unwrap(), socket.unwrap());
            stream.write_all(&response).unwrap();
            let _ = stream.read_to_end(&mut Vec::new());
        }
    });
    address
}

#[test]
fn no_server_configured() {
    let server = Server::start();
    let mut demo = server.program_command("demo", "tcp");
    assert_connect_error(
        demo.env_remove("OUTBOARD_SERVER"),
        "cudaErrorNoDevice",
        &["no GPU server is set", "outboard run"],
    );
}

#[test]
fn connection_refused() {
    let server = Server::start();
    let closed_port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
    let mut demo = server.program_command("demo", "tcp");
    demo.env("OUTBOARD_SERVER", &closed_port);
    assert_connect_error(&mut demo, "cudaErrorDevicesUnavailable", &[&closed_port, "check that gpu-serverd"]);
}

#[test]
fn server_does_not_respond() {
    let (server, listener) = (Server::start(), TcpListener::bind("127.0.0.1:0").unwrap());
    let mut demo = server.program_command("demo", "tcp");
    demo.env("OUTBOARD_SERVER", listener.local_addr().unwrap().to_string());
    assert_connect_error(&mut demo, "cudaErrorDevicesUnavailable", &["did not answer in time", "check"]);
}

#[test]
fn unresponsive_server_is_tried_once() {
    let (server, listener) = (Server::start(), TcpListener::bind("127.0.0.1:0").unwrap());
    let servers = format!("{},{}", listener.local_addr().unwrap(), server.address);
    run_expecting_success(server.program_command("demo", "tcp").env("OUTBOARD_SERVER", servers));
    listener.set_nonblocking(true).unwrap();
    assert_eq!(listener.incoming().map_while(Result::ok).count(), 1);
}

#[test]
fn server_has_no_gpu() {
    let server = Server::start_with(|command| _ = command.env("CUDA_VISIBLE_DEVICES", ""));
    assert_connect_error(&mut server.program_command("demo", "shm"), "cudaErrorNoDevice", &["no GPU", "NVRM"]);
}

#[test]
fn visible_devices_selects_no_gpu() {
    let server = Server::start();
    let mut demo = server.program_command("demo", "shm");
    assert_connect_error(
        demo.env("CUDA_VISIBLE_DEVICES", "1"),
        "cudaErrorNoDevice",
        &["CUDA_VISIBLE_DEVICES", "unset"],
    );
}

#[test]
fn server_loads_client_as_driver() {
    let server = Server::start_with(|command| _ = command.env("LD_LIBRARY_PATH", get_artifact_path("dist/lib")));
    assert_connect_error(
        &mut server.program_command("demo", "shm"),
        "cudaErrorNoDevice",
        &["NVIDIA's", "library path"],
    );
}

#[test]
fn wrong_identity() {
    let (server, other_cluster) = (Server::start(), Server::start());
    let keys = server.file.keys();
    for (identity, expected_phrases) in [
        (other_cluster.file.keys().tenant_path(), ["different clusters", "outboard init"]),
        (keys.dir().join("reader.pem"), ["reader", "tenant's identity"]),
        (keys.dir().join("absent.pem"), ["absent.pem", "copy"]),
        (server.file.path.clone(), ["cluster.toml", "copy"]),
    ] {
        let mut demo = server.program_command("demo", "tcp");
        assert_connect_error(demo.env("OUTBOARD_IDENTITY", identity), "cudaErrorNotPermitted", &expected_phrases);
    }
}

#[test]
fn other_encoding_version() {
    let server = Server::start();
    let mut demo = server.program_command("demo", "tcp");
    demo.env("OUTBOARD_SERVER", start_mock_server(&server, b"OUTBOARD\x63\0\0\0\0\0\0\0".into()));
    assert_connect_error(&mut demo, "cudaErrorSystemDriverMismatch", &["version 99", "upgrade"]);
}

/// A 0.1.0 server accepts a request of any wire version, so the client must detect the mismatch.
#[test]
fn older_wire_version() {
    let (server, wire_version) = (Server::start(), WireVersion(CUDA_WIRE_VERSION - 1));
    let response = Response::Ok(OpenResponse { wire_version, ..OpenResponse::new(Secret::random(), String::new()) });
    let mut demo = server.program_command("demo", "tcp");
    demo.env("OUTBOARD_SERVER", start_mock_server(&server, encode(&response)));
    assert_connect_error(&mut demo, "cudaErrorSystemDriverMismatch", &["CUDA wire version", "upgrade gpu-serverd"]);
}
