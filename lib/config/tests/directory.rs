//! The cluster directory on disk: creating it, and watching it for changes.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::time::{Duration, SystemTime};

use outboard_config::*;
use outboard_identity::{Authority, Certificate, Identity, Role};
use outboard_test_support::wait_until;
use tempfile::TempDir;

fn create_test_cluster() -> (TempDir, ClusterFile) {
    let directory = tempfile::tempdir().unwrap();
    let file = ClusterFile::load(&create_cluster(directory.path(), &NewCluster::default()).unwrap()).unwrap();
    (directory, file)
}

fn start_server(file: &ClusterFile) -> std::sync::Arc<Identity> {
    let watcher = ClusterFileWatcher::open(&file.path, Strictness::Lenient).unwrap();
    load_server_identity(&watcher, &file.config.nodes[0].name, Some(file.dir())).unwrap()
}

#[test]
fn new_cluster_has_private_identities() {
    let (_directory, file) = create_test_cluster();
    let (keys, node) = (file.keys(), file.select_gpu_server(None).unwrap());
    assert_eq!(node.gpu_listen_address().to_string(), "127.0.0.1:7470");
    let paths = [keys.admin_path(), keys.reader_path(), keys.node_path(&node.name), keys.tenant_path()];
    for (path, role) in paths.into_iter().zip(Role::ALL) {
        assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o600);
        assert_eq!(Identity::load(&path).unwrap().peer().role, role);
    }
    assert_eq!(fs::read(keys.dir().join(".gitignore")).unwrap(), b"*\n");
}

#[test]
fn new_cluster_records_its_keys() {
    let (_directory, file) = create_test_cluster();
    let describe = |path: &std::path::PathBuf| Certificate::load(path).unwrap().describe_holder();
    let mut holders: Vec<_> = file.keys().list_recorded_certificates().iter().map(describe).collect();
    holders.sort();
    assert_eq!(holders, ["a signer of nodes", "admin (admin)", "local (node)", "reader (reader)", "tenant (tenant)"]);
}

#[test]
fn existing_keys_are_never_overwritten() {
    let (directory, file) = create_test_cluster();
    let root_key = fs::read(file.keys().authority_path()).unwrap();
    fs::remove_file(&file.path).unwrap();
    let result = create_cluster(directory.path(), &NewCluster::default());
    assert!(matches!(result, Err(outboard_identity::Error::Exists { .. })));
    assert_eq!(fs::read(file.keys().authority_path()).unwrap(), root_key);
}

#[test]
fn missing_user_data_is_reported() {
    let (_directory, file) = create_test_cluster();
    let text = "cluster.name = 'a'\nnode = [{ name = 'n', role = 'both' }]\n\
        vm = [{ name = 'v', host = 'n', image = 'i', user_data = 'v.yaml' }]";
    let file = ClusterFile::from_text(&file.path, text.to_owned(), Strictness::Strict).unwrap();
    assert!(file.check_user_data_files().unwrap_err().to_string().contains("line 3: vm.user_data: cannot use"));
    fs::write(file.dir().join("v.yaml"), "#cloud-config").unwrap();
    file.check_user_data_files().unwrap();
}

#[test]
fn watcher_sees_same_size_rewrite() {
    let (_directory, file) = create_test_cluster();
    let watcher = ClusterFileWatcher::open(&file.path, Strictness::Strict).unwrap();
    let mut current = watcher.current();
    for port in 7000..7020 {
        fs::write(&file.path, file.text.replace("7470", &port.to_string())).unwrap();
        assert!(watcher.refresh(&mut current) && !watcher.refresh(&mut current));
        assert_eq!(current.config.nodes[0].gpu_port, port);
    }
}

#[test]
fn watcher_keeps_last_valid_file() {
    let (_directory, file) = create_test_cluster();
    let watcher = ClusterFileWatcher::open(&file.path, Strictness::Lenient).unwrap();
    fs::write(&file.path, "[cluster").unwrap();
    assert_eq!(watcher.current().text, file.text);
    fs::remove_file(&file.path).unwrap();
    assert_eq!(watcher.current().text, file.text);
}

#[test]
fn server_applies_revocations_from_invalid_file() {
    let (_directory, file) = create_test_cluster();
    let (server, key) = (start_server(&file), "ab".repeat(32));
    fs::write(&file.path, format!("{}\n[[revoked]]\nkey = '{key}'\n[[node]]\nrole = 7\n", file.text)).unwrap();
    wait_until("the key is revoked", || server.revocations().to_set().contains(&key));
}

#[test]
fn server_keeps_revocations_across_restart() {
    let (_directory, file) = create_test_cluster();
    let key = "ab".repeat(32);
    fs::write(&file.path, format!("{}\n[[revoked]]\nkey = '{key}'\n", file.text)).unwrap();
    drop(start_server(&file));
    fs::write(&file.path, &file.text).unwrap();
    assert_eq!(start_server(&file).revocations().to_set(), [key].into());
}

#[test]
fn server_reloads_renewed_certificate() {
    let (_directory, file) = create_test_cluster();
    let (server, expiry) = (start_server(&file), SystemTime::now() + Duration::from_secs(999));
    let authority = Authority::load(&file.keys().authority_path()).unwrap();
    let renewed = server.with_renewed_chain(&authority.renew(&server.certificate().unwrap(), expiry).unwrap()).unwrap();
    fs::write(file.keys().node_path(&server.peer().name), renewed.to_pem()).unwrap();
    wait_until("the certificate is reloaded", || server.expiry().unwrap() <= expiry);
}
