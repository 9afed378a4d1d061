#!/bin/bash
# Starts a Kubernetes control plane and containerd, writes the kubelet's config, and runs a command. It runs under
# isolate.sh, so every file, address and process disappears when the command ends.
# usage: start-cluster.sh COMMAND…
set -euo pipefail
[ $$ = 1 ] || { echo "run this script through make test-kubernetes"; exit 1; }
build=$PWD/build/kubernetes
export PATH=$PWD/dist/bin:/run/check/bin:$PATH:/usr/sbin:/sbin HOME=/run/check KUBECONFIG=/run/check/kubeconfig
unset "${!OUTBOARD_@}" "${!XDG_@}" LD_LIBRARY_PATH {http,https}_proxy {HTTP,HTTPS}_PROXY
export OUTBOARD_SYSTEM_CONFIG_DIR=/nonexistent

for directory in /run /var/lib /var/log /dev/shm; do mount -t tmpfs -o mode=755 tmpfs $directory; done
chmod 1777 /dev/shm
mkdir -p /run/check/{bin,cni,sysctl}
ln -s "$build"/conda/bin/{helm,kube*,runc} "$build"/debian/usr/bin/{containerd*,ctr,etcd} /run/check/bin
cp -R build/sim /run/check

# The kubelet writes these sysctls, which no namespace isolates, unless they have its values. Files take their place.
for directory in /proc/sys/{kernel,vm}; do mount --bind -o ro "$directory" "$directory"; done
for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
    kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
    path=${setting%=*}
    echo "${setting#*=}" >"/run/check/sysctl/${path##*/}"
    mount --bind "/run/check/sysctl/${path##*/}" "/proc/sys/$path"
done

# The cgroup file systems are mounted again, so that their roots are this namespace's.
mapfile -t cgroup_mounts < <(findmnt -rno TARGET,FSTYPE,FS-OPTIONS -t cgroup,cgroup2)
umount --recursive --lazy /sys/fs/cgroup
mount -t tmpfs tmpfs /sys/fs/cgroup
for line in "${cgroup_mounts[@]}"; do
    read -r target type options <<<"$line"
    mkdir -p "$target"
    mount -t "$type" -o "$options" "$type" "$target"
done
mount --make-rshared /

# The second address is the API server's service address, which needs no kube-proxy while it is local.
hostname node
ip link set lo up
ip address add 198.51.100.1/32 dev lo
ip address add 192.0.2.1/32 dev lo

cd /run/check
token=$(openssl rand -hex 16)
echo "$token,admin,admin,system:masters" >tokens.csv
openssl genrsa -out accounts.key 2048 2>/dev/null
cat >kubeconfig <<END
apiVersion: v1
kind: Config
current-context: check
clusters: [{name: check, cluster: {server: "https://198.51.100.1", certificate-authority: /run/check/pki/apiserver.crt}}]
users: [{name: check, user: {token: "$token"}}]
contexts: [{name: check, context: {cluster: check, user: check}}]
END
cat >cni/pods.conflist <<END
{"cniVersion": "1.0.0", "name": "pods", "plugins": [{"type": "ptp",
    "ipam": {"type": "host-local", "subnet": "203.0.113.0/24", "routes": [{"dst": "0.0.0.0/0"}]}}]}
END
cat >containerd.toml <<END
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt", "io.containerd.snapshotter.v1.aufs"]
[plugins."io.containerd.grpc.v1.cri"]
enable_cdi = true
disable_apparmor = true
restrict_oom_score_adj = true
sandbox_image = "localhost/pod:0.1.0"
cni = {bin_dir = "$build/debian/usr/lib/cni", conf_dir = "/run/check/cni"}
END
cat >kubelet.yaml <<END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
cgroupsPerQOS: false
enforceNodeAllocatable: []
evictionHard: {memory.available: 1Mi}
failSwapOn: false
imageGCHighThresholdPercent: 100
localStorageCapacityIsolation: false
makeIPTablesUtilChains: false
oomScoreAdj: 0
protectKernelDefaults: true
resolvConf: ""
# These shorten the retries after injected faults.
syncFrequency: 10s
featureGates: {KubeletCrashLoopBackOffMax: true, DRAConsumableCapacity: true}
crashLoopBackOff: {maxContainerRestartPeriod: 2s}
END

gates=--feature-gates=DRAConsumableCapacity=true
containerd --config containerd.toml &>containerd.log &
etcd --data-dir etcd --listen-client-urls http://127.0.0.1:2379 --advertise-client-urls http://127.0.0.1:2379 \
    --listen-peer-urls http://127.0.0.1:2380 &>etcd.log &
kube-apiserver $gates --etcd-servers http://127.0.0.1:2379 --advertise-address 198.51.100.1 --secure-port 443 \
    --service-cluster-ip-range 192.0.2.0/24 --cert-dir pki --token-auth-file tokens.csv --authorization-mode RBAC \
    --service-account-issuer https://kubernetes.default.svc --service-account-key-file accounts.key \
    --service-account-signing-key-file accounts.key &>kube-apiserver.log &
until kubectl get --raw /readyz &>/dev/null; do
    ((SECONDS < 300)) || { tail kube-apiserver.log; exit 1; }
    sleep 2
done
options=("$gates" --kubeconfig kubeconfig --leader-elect=false --secure-port 0)
kube-scheduler "${options[@]}" &>kube-scheduler.log &
kube-controller-manager "${options[@]}" --root-ca-file pki/apiserver.crt --service-account-private-key-file accounts.key \
    --flex-volume-plugin-dir /run/check/flex &>kube-controller-manager.log &
for image in "$build"/test-{driver,pod}.tar; do ctr --namespace k8s.io images import "$image" >/dev/null; done

cd "$OLDPWD"
"$@" || { tail -n 15 /run/check/*.log /var/log/pods/outboard_*/*/*.log; exit 1; }
