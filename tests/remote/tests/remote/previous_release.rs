//! Today's programs against those of release 0.1.0, in both directions.

use outboard_link::{ConnectOptions, query_cuda_version};
use outboard_protocol::handshake::{CUDA_WIRE_VERSION, OpenRequest};
use outboard_remote_tests::Server;
use outboard_test_support::{get_artifact_path, get_library_path_with_fabric, isolated_command, run_expecting_success};

use crate::{connect_errors::assert_connect_error, tls::load_client_config};

const CURRENT_DIST: &str = "dist";
const PREVIOUS_DIST: &str = "build/lab/previous-release/dist";
const PREVIOUS_WIRE_VERSION: u32 = 1;

fn start_server(dist: &str) -> Server {
    Server::start_binary(&get_artifact_path(&format!("{dist}/bin/gpu-serverd")), |_| {})
}

/// Takes a lease through its whole life cycle with the `outboard` command of `client_dist`.
fn assert_lease_commands_work(client_dist: &str, server_dist: &str) {
    let server = start_server(server_dist);
    let node = server.file.config.nodes[0].name.to_string();
    let run_gpu_command = |arguments: &str| {
        let mut command = isolated_command(get_artifact_path(&format!("{client_dist}/bin/outboard")));
        command.arg("gpu").args(arguments.split(' ')).arg("--config").arg(&server.file.path);
        run_expecting_success(command.arg("--at").arg(format!("{node}={}", server.address)))
    };
    assert!(run_gpu_command("list").contains("simulated GPU"));
    run_gpu_command("lease training --gpus 1 --gpu-memory 1GiB");
    run_gpu_command("renew training");
    assert!(run_gpu_command("leases --json").contains("\"training\""));
    run_gpu_command("release training");
    assert!(!run_gpu_command("leases --json").contains("\"training\""));
    run_gpu_command(&format!("drain {node}"));
    run_gpu_command(&format!("undrain {node}"));
}

/// A CUDA program runs over each link if the wire versions match. Otherwise its error has `expected_remedy`.
fn assert_cuda_follows_wire_version(client_dist: &str, server_dist: &str, expected_remedy: &str) {
    let server = start_server(server_dist);
    for link in outboard_remote_tests::LINKS {
        let mut demo = server.program_command("demo", link);
        demo.env("LD_LIBRARY_PATH", get_library_path_with_fabric(&format!("{client_dist}/lib")));
        if CUDA_WIRE_VERSION == PREVIOUS_WIRE_VERSION {
            run_expecting_success(&mut demo);
        } else {
            assert_connect_error(&mut demo, "cudaErrorSystemDriverMismatch", &["CUDA wire version", expected_remedy]);
        }
    }
}

#[test]
#[ignore = "needs a build of the previous release; `make test-remote-release` runs it"]
fn lease_commands_work_with_previous_server() {
    assert_lease_commands_work(CURRENT_DIST, PREVIOUS_DIST);
}

#[test]
#[ignore = "needs a build of the previous release; `make test-remote-release` runs it"]
fn previous_lease_commands_work() {
    assert_lease_commands_work(PREVIOUS_DIST, CURRENT_DIST);
}

#[test]
#[ignore = "needs a build of the previous release; `make test-remote-release` runs it"]
fn previous_server_reports_cuda_version() {
    let server = start_server(PREVIOUS_DIST);
    let options = ConnectOptions {
        server: &server.address,
        tls: load_client_config(&server, "tenant.pem"),
        server_name: outboard_identity::any_node_server_name(),
        request: OpenRequest::default(),
        link: None,
    };
    assert_eq!(query_cuda_version(&options).unwrap(), 13000);
}

#[test]
#[ignore = "needs a build of the previous release; `make test-remote-release` runs it"]
fn cuda_program_with_previous_server() {
    assert_cuda_follows_wire_version(CURRENT_DIST, PREVIOUS_DIST, "upgrade gpu-serverd");
}

#[test]
#[ignore = "needs a build of the previous release; `make test-remote-release` runs it"]
fn cuda_program_with_previous_client() {
    assert_cuda_follows_wire_version(PREVIOUS_DIST, CURRENT_DIST, "upgrade the Outboard client");
}
