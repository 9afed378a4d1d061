//! The names that scripts written for 0.1.0 use: options, JSON keys, D-Bus members and metrics.

use std::{collections::BTreeSet, fs, process::Command};

use outboard_compat::{Values, read_fixture};
use outboard_test_support::{
    get_artifact_path, isolated_command, retry_until_ok, run_and_capture, run_expecting_success,
};

use crate::sandbox::{NODE_ADDRESS, kill_and_wait, run_in_sandbox};

#[test]
fn subcommands_and_options_exist() {
    for line in read_fixture("options.txt").lines() {
        let (options, words): (Vec<_>, Vec<_>) = line.split(' ').partition(|word| word.starts_with('-'));
        let mut command = isolated_command(get_artifact_path("dist/bin").join(words[0]));
        let help = run_expecting_success(command.args(&words[1..]).arg("--help"));
        let help_words: Vec<_> = help.split([' ', ',', '[', '=', '\n']).collect();
        for option in options {
            assert!(help_words.contains(&option), "`{}` lacks the option {option}", words.join(" "));
        }
    }
}

#[test]
fn node_json_keys_exist() {
    run_in_sandbox(|sandbox| {
        sandbox.start_noded();
        let daemons = [sandbox.start_gpu_server(), sandbox.start_vm_agent()];
        let changed_config = read_fixture("operator/cluster.toml").replace("= 120", "= 121");
        fs::write(sandbox.directory.join("operator/changed.toml"), changed_config).unwrap();
        let machine_specific = ["version", "boot_id", "time", "hardware", "state", "addresses", "health"];
        sandbox.expect_json("status", "status", Values::AllExcept(&machine_specific));
        sandbox.expect_json("config-diff", "config diff changed.toml", Values::AllExcept(&["diff"]));
        sandbox.expect_json("key-list-nodes", "key list --nodes", Values::AllExcept(&["holder"]));
        sandbox.expect_json("doctor", "doctor", Values::AllExcept(&["problems"]));
        sandbox.expect_json("logs", "logs n1 --previous -n 1", Values::AllExcept(&[]));
        daemons.into_iter().for_each(kill_and_wait);
    });
}

#[test]
fn gpu_json_keys_exist() {
    run_in_sandbox(|sandbox| {
        sandbox.start_noded();
        let server = sandbox.start_gpu_server();
        sandbox.expect_json("gpu-list", "gpu list", Values::AllExcept(&["name", "utilization", "used"]));
        sandbox.expect_json("gpu-leases", "gpu leases", Values::AllExcept(&["usage"]));
        sandbox.expect_json("top", "top --once", Values::None);
        kill_and_wait(server);
    });
}

#[test]
fn error_json_keys_exist() {
    run_in_sandbox(|sandbox| {
        let values = Values::AllExcept(&["error", "detail", "message"]);
        fs::write(sandbox.directory.join("operator/invalid.toml"), "x=1\n").unwrap();
        sandbox.expect_json("config-check", "config check invalid.toml", values);
        sandbox.expect_json("unreachable/status", "status", values);
        sandbox.expect_json("unreachable/config-diff", "config diff", values);
        sandbox.expect_json("unreachable/upgrade-list", "upgrade --list", values);
        sandbox.expect_json("unreachable/vm-list", "vm list", values);
    });
}

/// Returns one line for each member of the `org.outboard` interfaces in `xml`, with its kind, name and signature.
fn list_dbus_members(xml: &str) -> BTreeSet<String> {
    let (mut interface, mut members) = ("", Vec::<String>::new());
    for tag in xml.split('<') {
        let get_attribute = |name: &str| {
            tag.split_once(&format!(" {name}=\"")).and_then(|(_, rest)| rest.split('"').next()).unwrap_or("")
        };
        match tag.split(' ').next().unwrap() {
            "interface" => interface = get_attribute("name"),
            kind @ ("method" | "signal" | "property") => members.push(
                [interface, kind, get_attribute("name"), get_attribute("type"), get_attribute("access")].join(" "),
            ),
            "arg" => {
                let member = members.last_mut().unwrap();
                // A signal's arguments have no direction, although 0.1.0 prints one.
                let direction = if member.contains(" signal ") { "" } else { get_attribute("direction") };
                *member += &format!(" {direction}:{}", get_attribute("type"));
            }
            _ => {}
        }
    }
    members.into_iter().filter(|member| member.starts_with("org.outboard.")).collect()
}

#[test]
fn dbus_members_exist() {
    run_in_sandbox(|sandbox| {
        sandbox.start_noded();
        let daemons = [sandbox.start_gpu_server(), sandbox.start_vm_agent()];
        let mut released_count = 0;
        for name in ["Fabric1", "Gpu1", "Node1", "Upgrade1", "Vm1"] {
            let introspect =
                format!("bus n1 -- busctl introspect --xml-interface org.outboard.{name} /org/outboard/{name}");
            let actual = list_dbus_members(&sandbox.run_outboard(&introspect));
            let released = list_dbus_members(&read_fixture(&format!("dbus/{name}.xml")));
            let missing: Vec<_> = released.difference(&actual).collect();
            assert!(missing.is_empty(), "{name} lacks {missing:#?}, and has {actual:#?}");
            released_count += released.len();
        }
        assert_eq!(released_count, 52);
        daemons.into_iter().for_each(kill_and_wait);
    });
}

/// Returns each sample's metric name and labels, without its value.
fn list_metric_series(text: &str) -> Vec<(&str, BTreeSet<&str>)> {
    let samples = text.lines().filter_map(|line| line.rsplit_once('}')?.0.split_once('{'));
    samples.map(|(name, labels)| (name, labels.split(',').collect())).collect()
}

#[test]
fn metrics_exist() {
    run_in_sandbox(|sandbox| {
        sandbox.start_noded();
        let server = sandbox.start_gpu_server();
        let released_text = read_fixture("metrics.txt");
        let released_series = list_metric_series(&released_text);
        assert_eq!(released_series.len(), 20);
        let mut curl = Command::new("curl");
        curl.args(["-sS", "--fail", "--insecure", "--noproxy", "*", &format!("https://{NODE_ADDRESS}:7472/metrics")]);
        curl.arg("--cert").arg(sandbox.directory.join("operator/keys/reader.pem"));
        retry_until_ok("every released metric", || {
            let (text, _) = run_and_capture(&mut curl).map_err(|(_, stderr)| stderr)?;
            let series = list_metric_series(&text);
            let is_missing = |(name, labels): &&(&str, BTreeSet<&str>)| {
                !series
                    .iter()
                    .any(|(actual_name, actual_labels)| actual_name == name && actual_labels.is_superset(labels))
            };
            released_series
                .iter()
                .find(is_missing)
                .map_or(Ok(()), |missing| Err(format!("{missing:?} is not in:\n{text}")))
        });
        kill_and_wait(server);
    });
}
