//! Invalid or excessive input ends only the connection that sent it.

use std::{
    io::{Read, Write},
    net::TcpStream,
    os::unix::process::CommandExt,
    process::Stdio,
    time::Duration,
};

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use outboard_link::{ConnectOptions, FlushMode};
use outboard_protocol::handshake::{ClientHello, OpenResponse};
use outboard_remote_tests::{LINKS, Server};
use outboard_test_support::{DEFAULT_TIMEOUT, run_expecting_success, wait_until};
use rustls::StreamOwned;

use crate::tls::{create_tls_client, load_client_config, make_nvml_request, open_session};

/// Calls `send_input` while other clients are connected. Afterwards, those clients and a new one must still work.
fn assert_other_clients_unaffected(send_input: impl FnOnce(&Server)) {
    let server = Server::start();
    let mut clients = LINKS.map(|link| server.start_idle_client(link));
    send_input(&server);
    clients.iter_mut().for_each(|client| assert_eq!(client.launch(), "cudaSuccess"));
    run_expecting_success(&mut server.program_command("demo", "tcp"));
}

#[test]
fn malformed_handshake_is_refused() {
    assert_other_clients_unaffected(|server| {
        for (input, expected_reason) in [
            (&b"GET / HTTP/1.1\r\n\r\n"[..], "does not speak"),
            (b"OUTBOARD\x63\0\0\0\0\0\0\0", "version 99"),
            (b"OUTBOARD\x01\0\0\0\xff\xff\xff\xff", "over the limit"),
            (b"OUTBOARD\x01\0\0\0\x02\0\0\0{]", "malformed"),
        ] {
            let mut stream = StreamOwned::new(create_tls_client(server), TcpStream::connect(&server.address).unwrap());
            stream.write_all(input).unwrap();
            let mut response = Vec::new();
            let _ = stream.read_to_end(&mut response);
            assert!(String::from_utf8_lossy(&response).contains(expected_reason), "{response:?}");
        }
    });
}

#[test]
fn malformed_request_closes_link() {
    assert_other_clients_unaffected(|server| {
        for (message, expected_log) in [(&[1, 2, 3][..], "shorter than its header"), (&[0xff; 200], "pointer list")] {
            let options = ConnectOptions {
                server: &server.address,
                tls: load_client_config(server, "tenant.pem"),
                server_name: outboard_identity::any_node_server_name(),
                request: make_nvml_request(),
                link: None,
            };
            // SAFETY: an NVML connection has no arena.
            let (link, _) = unsafe { outboard_link::connect(&options) }.unwrap();
            link.sender.send(message, &[], FlushMode::Immediate).unwrap();
            assert!(
                link.waiter.check_connected(Some(DEFAULT_TIMEOUT)).is_err(),
                "{expected_log}: the link stayed open"
            );
            wait_until(expected_log, || server.read_log().contains(expected_log));
        }
    });
}

/// Starts a server with a hard limit of `max_descriptors`, and raises this process's soft limit.
fn start_server_with_descriptor_limit(max_descriptors: u64) -> Server {
    let (_, hard_limit) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, hard_limit, hard_limit).unwrap();
    let set_limit = move || Ok(setrlimit(Resource::RLIMIT_NOFILE, 1024, max_descriptors.min(hard_limit))?);
    // SAFETY: `setrlimit` is a single system call.
    Server::start_with(|command| _ = unsafe { command.pre_exec(set_limit) })
}

/// With a low descriptor limit, the server closes the oldest unauthenticated connections.
#[test]
fn stalled_connections_do_not_block_clients() {
    for max_descriptors in [1024, u64::MAX] {
        let (server, mut tls_hello) = (start_server_with_descriptor_limit(max_descriptors), Vec::new());
        create_tls_client(&server).write_tls(&mut tls_hello).unwrap();
        let stalled_sockets: Vec<_> = (0..1100).map(|_| TcpStream::connect(&server.address).unwrap()).collect();
        let mut demo = server.program_command("demo", "tcp").stdout(Stdio::null()).spawn().unwrap();
        // While the program runs, half of the sockets send a valid TLS hello one byte at a time.
        for byte in tls_hello.chunks(1).take_while(|_| demo.try_wait().unwrap().is_none()) {
            stalled_sockets.iter().step_by(2).for_each(|mut socket| _ = socket.write(byte));
            std::thread::sleep(Duration::from_millis(50));
        }
        assert!(demo.wait().unwrap().success());
        assert!(!server.read_log().contains("cannot accept"), "the server ran out of descriptors");
    }
}

#[test]
fn handshake_limit_is_per_identity() {
    let server = start_server_with_descriptor_limit(u64::MAX);
    let tls = load_client_config(&server, "tenant.pem");
    let start_handshake = || {
        let mut session = open_session(&server, &tls)?;
        session.request::<OpenResponse>(&ClientHello::Open(make_nvml_request())).map(|_| session)
    };
    let sessions: Vec<_> = (0..1024).map(|_| start_handshake().unwrap()).collect();
    assert!(start_handshake().is_err_and(|error| error.to_string().contains("1024")));
    let admin_key = server.file.keys().dir().join("admin.pem");
    run_expecting_success(server.program_command("demo", "tcp").env("OUTBOARD_IDENTITY", admin_key));
    drop(sessions);
    wait_until("the tenant to be accepted again", || start_handshake().is_ok());
}
