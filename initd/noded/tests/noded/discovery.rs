//! Peer discovery between nodes on one bridge.

use std::collections::HashMap;
use std::fs;
use std::net::{Ipv6Addr, SocketAddrV6, TcpListener, UdpSocket};
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use outboard_dbus::fabric::FabricProxy;
use outboard_dbus::gpu::{self, Device};
use outboard_dbus::zbus::connection::Builder;
use outboard_identity::{Authority, Role};
use outboard_test_support::{run_shell, wait_until};
use serde_json::{Value, json};
use tokio::runtime::Runtime;

use crate::machine::Machine;
use crate::monitor::Monitor;
use crate::sandbox::{Sandbox, build_cluster_text, run_in_sandbox};

/// Returns a cluster file with no addresses, so that its nodes can discover each other only by multicast.
fn build_unaddressed_text(nodes: u8) -> String {
    let node = |number| {
        format!("[[node]]\nname = 'n{number}'\nrole = 'gpu-server'\nlink = [{{ name = 'eth0', dhcp = false }}]\n")
    };
    (1..=nodes).map(node).fold("[cluster]\nname = 'lab'\n".to_owned(), |all, node| all + &node)
}

/// Returns the addresses of `node`'s only peer, once they include its fabric address.
fn wait_for_peer_addresses(sandbox: &Sandbox, node: &str) -> Value {
    let mut addresses = Value::Null;
    wait_until("the peer's address on the fabric", || {
        let Ok(output) = sandbox.try_run(&format!("fabric {node} --json")) else { return false };
        addresses = serde_json::from_str::<Value>(&output).unwrap()[0]["peers"][0]["addresses"].clone();
        addresses[0].as_str().is_some_and(|first| first.starts_with("fd12:"))
    });
    addresses
}

/// The PeerAdded and PeerRemoved signals that each node has emitted.
#[derive(Clone, Default)]
struct SignalLog(Arc<Mutex<HashMap<Pair, Vec<Signal>>>>);

/// The number of the node that emitted a signal, and the name of its peer.
type Pair = (usize, String);

/// Whether the peer was added, and when.
type Signal = (bool, Instant);

impl SignalLog {
    fn subscribe(&self, runtime: &Runtime, watcher: usize, machine: &Machine) {
        let mut stream = runtime.block_on(async {
            let bus = Builder::address(machine.bus_address().as_str()).build().await.unwrap();
            FabricProxy::new(&bus).await.unwrap().inner().receive_all_signals().await.unwrap()
        });
        let log = self.0.clone();
        runtime.spawn(async move {
            while let Some(signal) = stream.next().await {
                let (added, peer) = (signal.header().member().unwrap() == "PeerAdded", signal.body().deserialize());
                log.lock().unwrap().entry((watcher, peer.unwrap())).or_default().push((added, Instant::now()));
            }
        });
    }

    fn count(&self) -> usize {
        self.0.lock().unwrap().values().map(Vec::len).sum()
    }

    /// Waits for each watcher's signal number `nth` about each peer, and returns the time of the last.
    fn wait_for_nth(&self, pairs: impl IntoIterator<Item = (usize, usize)>, nth: usize) -> Instant {
        let time = |(watcher, peer)| {
            let key = (watcher, format!("n{peer}"));
            let signal = || self.0.lock().unwrap().get(&key)?.get(nth).copied();
            wait_until(&format!("signal {nth} of n{watcher} about n{peer}"), || signal().is_some());
            let (added, time) = signal().unwrap();
            assert_eq!(added, nth.is_multiple_of(2));
            time
        };
        pairs.into_iter().map(time).max().unwrap()
    }
}

/// Builds an mDNS announcement without the code under test.
fn build_announcement(node: &str, port: u16, ttl: u8) -> Vec<u8> {
    let name = [&[node.len().try_into().unwrap()], node.as_bytes(), b"\x09_outboard\x04_tcp\x05local\0"].concat();
    let srv = [&name[..], &[0, 33, 0x80, 1, 0, 0, 0, ttl, 0, 7, 0, 0, 0, 0], &port.to_be_bytes(), &[0]].concat();
    let txt = [&name[..], &[0, 16, 0x80, 1, 0, 0, 0, ttl, 0, 12], b"\x0bcluster=lab"].concat();
    [&[0, 0, 0x84, 0, 0, 0, 0, 2, 0, 0, 0, 0][..], &srv, &txt].concat()
}

/// The multicast DNS group on the sandbox's bridge.
fn get_multicast_group() -> SocketAddrV6 {
    SocketAddrV6::new("ff02::fb".parse().unwrap(), 5353, 0, nix::net::if_::if_nametoindex("br0").unwrap())
}

/// Starts `node_count` nodes in sequence, then disconnects the last while forged announcements for it continue. Returns
/// the longest time until a new node and all others had discovered each other, and the time until all had dropped the
/// last. `inspect` is called with the first node while the rest still run.
fn measure_join_and_leave(sandbox: &Sandbox, node_count: u8, inspect: impl FnOnce(&Machine)) -> (Duration, Duration) {
    sandbox.write_config(&build_unaddressed_text(node_count));
    let (runtime, signals, last) = (Runtime::new().unwrap(), SignalLog::default(), usize::from(node_count));
    let mut machines: Vec<_> = (1..=node_count).map(|number| Machine::flash(sandbox, number)).collect();
    for (index, machine) in machines.iter().enumerate() {
        signals.subscribe(&runtime, index + 1, machine);
        machine.add_permanent_neighbors(node_count);
    }
    let mut joins = Vec::new();
    for new in 1..=last {
        let started = Instant::now();
        machines[new - 1].start();
        if new > 1 {
            joins.push(signals.wait_for_nth((1..new).flat_map(|other| [(other, new), (new, other)]), 0) - started);
        }
    }

    joins.sort();
    let (median, joined) = (joins[joins.len() / 2], joins[joins.len() - 1]);
    println!("{node_count} nodes: a new one is discovered by all in {median:.2?} (median), {joined:.2?} (longest)");

    // Forged gateways claim to be the last node and a nonexistent one, with keys from another root.
    let foreign_root = Authority::generate(&"lab".parse().unwrap()).unwrap();
    let forged = [format!("n{last}"), "nonexistent".to_owned()].map(|name| {
        let tls = foreign_root.issue(&name.parse().unwrap(), Role::Node).unwrap().server_config().unwrap();
        let listener = runtime.block_on(tokio::net::TcpListener::bind("[::]:0")).unwrap();
        let port = listener.local_addr().unwrap().port();
        runtime.spawn(outboard_dbus::gateway::serve(
            listener,
            tls,
            Default::default(),
            tokio::sync::watch::Sender::default().subscribe(),
            tokio::sync::mpsc::channel(1).0,
        ));
        build_announcement(&name, port, 120)
    });
    let probe_listener = TcpListener::bind("[::]:0").unwrap();
    let probe = build_announcement("probe", probe_listener.local_addr().unwrap().port(), 120);
    let (socket, goodbye) = (UdpSocket::bind("[::]:5353").unwrap(), build_announcement("n1", 7471, 0));
    let before = signals.count();
    let disconnected_at = Instant::now();
    run_shell(&format!("ip link set n{last} nomaster"));
    wait_until("the dead node to be dropped", || {
        for packet in forged.iter().chain([&probe, &goodbye]) {
            socket.send_to(packet, get_multicast_group()).unwrap();
        }
        std::thread::sleep(Duration::from_millis(400));
        signals.count() >= before + 2 * (last - 1)
    });
    let dropped = signals.wait_for_nth((1..last).flat_map(|other| [(other, last), (last, other)]), 1) - disconnected_at;
    probe_listener.set_nonblocking(true).unwrap();
    probe_listener.accept().expect("no node dialed a forged announcement, so the test proves nothing");
    // There is one signal per connection and one per disconnection: no live peer flapped, and no forged one was added.
    assert_eq!(signals.count(), last * (last - 1) + 2 * (last - 1));

    println!("a dead one is dropped by all in {dropped:.2?}");
    inspect(&machines[0]);
    (joined, dropped)
}

#[test]
fn forged_announcements_do_not_affect_membership() {
    // Only the benchmark checks the times, because other tests run beside this one.
    run_in_sandbox(|sandbox| _ = measure_join_and_leave(sandbox, 3, |_| ()));
}

#[test]
#[ignore = "a benchmark: make bench-discovery"]
fn benchmark_hundred_nodes() {
    run_in_sandbox(|sandbox| {
        let (joined, dropped) = measure_join_and_leave(sandbox, 100, |node| {
            println!("one noded holds {} KiB of anonymous memory", node.read_anonymous_kib());
            let (initial_cpu_time, idle) = (node.read_cpu_time(), Duration::from_secs(10));
            std::thread::sleep(idle);
            println!(
                "and uses {:.2}% of a core",
                100.0 * (node.read_cpu_time() - initial_cpu_time).div_duration_f64(idle)
            );
        });
        assert!(joined < Duration::from_secs(2) && dropped < Duration::from_secs(10));
    });
}

#[test]
fn peer_survives_restart_and_failover() {
    run_in_sandbox(|sandbox| {
        let file = build_cluster_text(2).replace("'lab'", "'lab'\n[fabric]\nmulticast = false");
        sandbox.write_config(&file.replace("link =", "fabric.ports = ['lan']\nlink ="));
        let (runtime, signals) = (Runtime::new().unwrap(), SignalLog::default());
        let mut machines = [Machine::flash(sandbox, 1), Machine::flash(sandbox, 2)];
        signals.subscribe(&runtime, 1, &machines[0]);
        machines.iter_mut().for_each(Machine::start);
        signals.wait_for_nth([(1, 2)], 0);
        machines[1].start();
        sandbox.wait_for_status("n2", "health", "ok");
        // Each must know the other's second address before the first becomes unreachable.
        ["n2", "n1"].iter().for_each(|node| drop(wait_for_peer_addresses(sandbox, node)));

        run_shell("ip -n n1 route add blackhole 10.0.0.12; ip -n n2 route add blackhole 10.0.0.11");
        let fabric_connection_check = "ip netns exec n1 ss -Htn state established | grep -q fd12:";
        wait_until("another connection", || {
            Command::new("sh").args(["-c", fabric_connection_check]).status().unwrap().success()
        });
        assert_eq!(signals.count(), 1);
    });
}

#[test]
fn seeded_peer_is_published() {
    run_in_sandbox(|sandbox| {
        // Neither node is at the address that the file gives, and only the second is at a seed.
        let file =
            build_cluster_text(2).replace("'lab'", "'lab'\n[fabric]\nmulticast = false\nseeds = ['10.0.0.12:7471']");
        sandbox.write_config(&file.replace("link =", "fabric.ports = ['lan']\nlink ="));
        let text = sandbox.read_config();
        let mut first = Machine::flash(sandbox, 1);
        fs::write(first.root.join("boot/cluster.toml"), text.replace("10.0.0.12/", "10.0.0.92/")).unwrap();
        first.start();
        sandbox.wait_for_status("n1", "health", "ok");

        let monitor = Monitor::start(sandbox, "admin");
        let mut second = Machine::flash(sandbox, 2);
        fs::write(second.root.join("boot/cluster.toml"), text.replace("10.0.0.11/", "10.0.0.91/")).unwrap();
        second.start();
        monitor.wait_for_output("InterfacesAdded (objectpath '/org/outboard/Fabric1/peers/n2'");
        sandbox.wait_for_output("doctor n2", "n2: the node serves no GPU");

        let devices = vec![Device { name: "A GPU".into(), uuid: "GPU-1".into(), memory: 1 << 30 }];
        let runtime = Runtime::new().unwrap();
        let server =
            Builder::address(second.bus_address().as_str()).serve_at(gpu::PATH, gpu::Gpu::with_devices(devices));
        let _server = runtime.block_on(server.name(gpu::NAME).build()).unwrap();
        monitor.wait_for_output("PropertiesChanged ('org.outboard.Peer1', {'Gpus': <[('A GPU', 'GPU-1'");
        let expected = Ok("n2: no problem found\n".to_owned());
        wait_until("doctor finds no problem", || sandbox.try_run("doctor n2 --identity keys/reader.pem") == expected);

        let addresses = wait_for_peer_addresses(sandbox, "n1");
        let on_fabric = addresses[0].as_str().unwrap();
        assert_eq!(addresses, json!([on_fabric, "10.0.0.12"]));
        run_shell("ip address add fd12:6596:191d:1::1/64 dev br0 nodad");
        sandbox.run(&format!("status n2 --at n2={on_fabric}"));
        sandbox.wait_for_output("fabric", "n2    lan   ethernet  active");
    });
}

#[test]
fn unicast_query_is_answered() {
    run_in_sandbox(|sandbox| {
        sandbox.write_config(&build_cluster_text(2));
        let _node = Machine::boot(sandbox, 1);
        let query = b"\x12\x34\0\0\0\x01\0\0\0\0\0\0\x09_outboard\x04_tcp\x05local\0\0\x0c\0\x01";
        let (socket, mut reply) = (UdpSocket::bind((Ipv6Addr::UNSPECIFIED, 0)).unwrap(), [0; 512]);
        socket.set_read_timeout(Some(Duration::from_millis(200))).unwrap();
        wait_until("an answer", || {
            socket.send_to(query, get_multicast_group()).and_then(|_| socket.recv(&mut reply)).is_ok()
        });
        assert_eq!((&reply[..8], &reply[12..query.len()]), (&b"\x12\x34\x84\0\0\x01\0\x04"[..], &query[12..]));
    });
}

#[test]
fn doctor_reports_unreachable_peer() {
    run_in_sandbox(|sandbox| {
        sandbox.write_config(&build_cluster_text(2));
        let (mut second, _first) = (Machine::flash(sandbox, 2), Machine::boot(sandbox, 1));
        sandbox.run_expecting_failure("doctor", "n2: cannot connect to 10.0.0.12:7471");

        run_shell("for n in n1 n2; do ip link set $n type bridge_slave isolated on; done");
        second.start();
        sandbox.wait_for_status("n2", "health", "ok");
        sandbox.run_expecting_failure("doctor", "n1: the node cannot reach n2");
    });
}
