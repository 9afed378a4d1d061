#!/bin/bash
# A real libvirt runs an emulated domain with no operating system, for which vm-agent provides the guest kit and a
# lease.
. packaging/checks/host.sh
ip address add 192.0.2.1/32 dev lo
sed -i 's/^role = "gpu-server"/role = "both"/; s/^address = "127.0.0.1"/address = "192.0.2.1"/' /etc/outboard/cluster.toml
node=$(basename /etc/outboard/keys/nodes/*.pem .pem)
printf '[[vm]]\nname = "trainer"\nhost = "%s"\nimage = "libvirt"\ngpus = [{ memory = "20GiB" }]\n' "$node" >>/etc/outboard/cluster.toml
outboard key tenant trainer >/dev/null
start_server

# So that neither libvirt nor vm-agent sees this machine's adapters and cgroups.
mount -t sysfs sysfs /sys
mount -t tmpfs tmpfs /sys/class
mkdir -p /etc/libvirt
getent passwd libvirt-qemu >/dev/null || useradd --system --user-group libvirt-qemu
printf '%s\n' 'stdio_handler = "file"' 'security_driver = "none"' 'namespaces = []' 'cgroup_controllers = []' \
    >/etc/libvirt/qemu.conf
LIBVIRT_LOG_FILTERS=2:qemu.qemu_monitor LIBVIRT_LOG_OUTPUTS=2:stderr libvirtd 2>libvirtd.log &
export LIBVIRT_DEFAULT_URI=qemu:///system
wait_until eval 'virsh -q list >/dev/null 2>&1'
truncate -s 1M /run/own.img
virsh -q define "$source/vm-agent/src/libvirt/stored.xml"
stored=$(virsh dumpxml trainer)
is_running() { [ "$(virsh list --name | xargs)" = trainer ]; }
start_agent() {
    vm-agent libvirt trainer 2>vm-agent.log &
    agent=$!
    wait_until grep -qs 'trainer is running' vm-agent.log
}

echo "The domain runs with the kit, the seed and a lease."
start_agent
is_running
has_lease_holders trainer
for disk in kit seed; do
    virsh qemu-monitor-command --hmp trainer info block | grep "/trainer/$disk.img (.*read-only)" >/dev/null
done
grep -aq '^lease = "trainer"' /run/outboard-libvirt/trainer/kit.img
expect_pass env OUTBOARD_SERVER=192.0.2.1:7470 OUTBOARD_IDENTITY=/etc/outboard/keys/tenant-trainer.pem OUTBOARD_LEASE=trainer ./demo
expect_failure "another vm-agent" vm-agent libvirt trainer

echo "The domain outlives the agent, and the next agent adopts it."
id=$(virsh domid trainer)
{ kill -KILL $agent; wait $agent || true; } 2>/dev/null
rm vm-agent.log
start_agent
[ "$(virsh domid trainer)" = "$id" ]

echo "The power button is pressed again if the guest ignores it, as this one does."
has_repeated_power_button() { (($(grep -o '"system_powerdown","id":"[^"]*"' libvirtd.log | sort -u | wc -l) >= 2)); }
kill $agent
wait_until has_repeated_power_button

echo "When the domain stops, its resources are released and its definition is unchanged."
virsh -q destroy trainer
wait $agent
has_lease_holders
[ ! -e /run/outboard-libvirt/trainer ]
[ "$(virsh dumpxml trainer)" = "$stored" ]

echo "A domain that cannot start keeps no lease, and one that was started without its GPUs is not modified."
mv /run/own.img /run/moved.img
expect_failure own.img vm-agent libvirt trainer
has_lease_holders
mv /run/moved.img /run/own.img
virsh -q start trainer
mkdir /run/outboard-libvirt/trainer # As an agent that was killed leaves it.
expect_failure "started without its GPUs" vm-agent libvirt trainer

echo "A domain with a saved memory state is not cold-booted."
virsh -q managedsave trainer
expect_failure "has a saved state" vm-agent libvirt trainer
virsh -q managedsave-remove trainer

echo "libvirt accepts the XML for a virtual function. None is passed through here."
virsh -q undefine trainer
virsh -q define --validate "$source/vm-agent/src/libvirt/with-devices.xml"
virsh domxml-to-native qemu-argv --domain trainer | grep 'vfio-pci.*0000:3b:00.2' >/dev/null
echo "All passed, with $(libvirtd --version)."
