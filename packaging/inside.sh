#!/bin/bash
# The part of test.sh that runs in the clean root. It follows docs/guides/install.md.
set -euo pipefail
trap 'echo "FAILED: $BASH_COMMAND"' ERR
cd /opt/test
ip link set lo up
expect_pass() { timeout 60 "$@" | tail -1 | grep -x PASS; }
find_driver() { ldconfig -p | awk '$1 == "libcuda.so.1" && !seen++ { print $NF }' | xargs -r realpath; }

start_server() {
    local command
    read -ra command < <(sed -n 's/^ExecStart=//p' /usr/lib/systemd/system/gpu-serverd.service)
    STATE_DIRECTORY=/var/lib/outboard "${command[@]}" &
    timeout 60 sh -c 'until ss -Hltn sport = :7470 | grep -q .; do sleep 0.1; done'
}
stop_server() { kill $!; wait $! || true; }

echo "The tarball runs a program where it is unpacked."
tar -xzf outboard-*.tar.gz
expect_pass env LD_LIBRARY_PATH=/opt/test/sim outboard-*/bin/outboard run -- ./demo

echo "The server's package has valid units, man pages and completions, and does not change the loader's search path."
dpkg -i outboard_*.deb >/dev/null
systemd-analyze verify gpu-serverd.service outboard-slurm.{service,timer} outboard-guest@trainer.service
[ -x /usr/share/outboard/slurm/prolog ]
man outboard-run | grep -- --stats >/dev/null
bash -c '. /usr/share/bash-completion/completions/outboard.bash; complete -p outboard' >/dev/null
[ -z "$(find_driver)" ]

echo "With the client's package, an ordinary user runs a program with no wrapper and no variables."
dpkg -i outboard-client_*.deb >/dev/null
outboard init /etc/outboard >/dev/null
LD_LIBRARY_PATH=/opt/test/sim start_server

install -m644 /etc/outboard/keys/tenant.pem /etc/outboard/tenant.pem
printf 'version = 1\nservers = ["127.0.0.1:7470"]\nidentity = "tenant.pem"\n' >/etc/outboard/client.toml
expect_pass setpriv --reuid=nobody --regid=nogroup --clear-groups env -i ./demo
expect_pass outboard run --link tcp --gpus 1 --gpu-memory 4GiB -- ./demo
stop_server

echo "A server with no driver does not load the client as its driver."
start_server
if timeout 60 ./demo >output 2>&1; then false; fi
grep "in place of NVIDIA's driver" output
stop_server

echo "A real driver takes precedence, wherever it is installed."
for directory in /usr/lib/x86_64-linux-gnu /usr/lib /usr/lib64; do
    cp sim/libcuda.so.1 $directory
    ldconfig
    [ "$(find_driver)" = $directory/libcuda.so.1 ]
    rm $directory/libcuda.so.1
done

echo "Removing the packages keeps the cluster's files."
dpkg --purge outboard outboard-client >/dev/null
[ -z "$(find_driver)" ]
[ -s /etc/outboard/cluster.toml ]
[ -s /etc/outboard/keys/authority.pem ]
echo "All passed."
