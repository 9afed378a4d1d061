//! Parsing a file that another release wrote.

use outboard_config::{Config, Strictness, extract_revoked_keys};

const HEADER: &str = "cluster.name = 'lab'\n[[node]]\nname = 'n'\nrole = 'both'\n\
    link = [{ name = 'lan', addresses = ['192.0.2.1/24'] }]\n";

/// Returns whether `suffix` is accepted as strict, lenient and best-effort input. The node must keep its address.
fn list_accepting_modes(suffix: &str) -> [bool; 3] {
    [Strictness::Strict, Strictness::Lenient, Strictness::BestEffort].map(|strictness| {
        let config = Config::parse_with(&format!("{HEADER}{suffix}"), strictness);
        config.inspect(|config| assert_eq!(config.nodes[0].host().as_str(), "192.0.2.1")).is_ok()
    })
}

#[test]
fn lenient_ignores_unknown_keys() {
    for suffix in ["bmc = 'a'", "[[switch]]\nname = 'a'", "fabric.congestion_control = true"] {
        assert_eq!(list_accepting_modes(suffix), [false, true, true], "{suffix}");
    }
}

#[test]
fn lenient_ignores_key_in_every_table() {
    let nodes: String =
        (0..500).map(|index| format!("[[node]]\nname = 'n{index}'\nrole = 'both'\nbmc = 1\n")).collect();
    let (config, warnings) = Config::parse_with_warnings(&format!("{HEADER}{nodes}"), Strictness::Lenient).unwrap();
    assert_eq!((config.nodes.len(), warnings.len(), warnings[0].key.as_str()), (501, 1, "node.bmc"));
}

#[test]
fn lenient_rejects_typos() {
    assert_eq!(list_accepting_modes("mig = [{ gpu = [0], instances = [] }]"), [false, false, true]);
}

#[test]
fn lenient_accepts_what_first_release_accepted() {
    let vm = "[[vm]]\nname = 'v'\nhost = 'n'\nimage = 'i'\nlink = 'lan'\naddress = '192.0.2.1/24'";
    assert_eq!(list_accepting_modes(vm), [false, true, true]);
}

#[test]
fn best_effort_drops_unknown_values() {
    assert_eq!(list_accepting_modes("[[node]]\nname = 'm'\nrole = 'storage'"), [false, false, true]);
}

#[test]
fn revocations_are_extracted_from_invalid_file() {
    let key = "AB".repeat(32);
    for prefix in ["version = 2", "[[node]]\nrole = 7", "name = "] {
        let text = format!("{prefix}\n[[revoked]]\nkey = 'short'\n[[revoked]]\nkey = '{key}'\nreason = 'lost'\n");
        assert_eq!(extract_revoked_keys(&text), [key.to_lowercase()], "{prefix}");
    }
}
