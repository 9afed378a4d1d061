#!/bin/bash
# A real Slurm, set up as docs/guides/schedulers.md says, queues jobs for two simulated GPUs.
. packaging/checks/host.sh
start_server

mkdir -p /run/munge /etc/slurm state spool
mungekey --create --keyfile /run/munge/key
munged --force --key-file /run/munge/key --log-file munged.log --seed-file /run/munge/seed
chown slurm state /etc/outboard/tenant.pem
chmod 600 /etc/outboard/tenant.pem
cat >/etc/slurm/slurm.conf <<END
ClusterName=check
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=slurm
StateSaveLocation=/run/check/state
SlurmdSpoolDir=/run/check/spool
SlurmctldPidFile=/run/check/slurmctld.pid
ProctrackType=proctrack/linuxproc
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
NodeName=localhost NodeAddr=127.0.0.1 CPUs=16
PartitionName=main Nodes=localhost Default=yes
$(grep -E '^(PrologSlurmctld|EpilogSlurmctld|Prolog|Epilog|TaskProlog)=' "$source/docs/guides/schedulers.md")
Licenses=remote_gpu:2,remote_gpu_20GiB:4,matlab:1
END
# Slurm looks addresses up with AI_ADDRCONFIG, which finds none while there is only 127.0.0.1.
ip address add 192.0.2.1/32 dev lo
slurmctld -D 2>slurmctld.log &
slurmd -D 2>slurmd.log &
is_idle() { [ "$(sinfo -ho %t)" = idle ]; }
wait_until is_idle

run_as_user() { setpriv --reuid=nobody --regid=nogroup --clear-groups env -i PATH=$PATH "$@"; }
submit_job() { run_as_user sbatch --parsable --output=%j.out --licenses="$1" --wrap="$2"; }
get_job_state() { squeue -ht all -j "$1" -o %T,%r; }
is_job_in_state() { [[ $(get_job_state "$1") == $2* ]]; }
is_ready() { grep -qsx ready "$1.out"; }
hold='sleep 600 | ./hold 16'

echo "Eight jobs queue for two GPUs, and each runs with a lease of its own."
jobs=()
for _ in {1..8}; do
    jobs+=("$(submit_job remote_gpu:1 'until [ -e go ]; do sleep 0.1; done; ./demo')")
done
wait_until has_lease_holders "slurm-${jobs[0]}" "slurm-${jobs[1]}"
wait_until is_job_in_state "${jobs[2]}" PENDING,Licenses
touch go
for job in "${jobs[@]}"; do
    wait_until is_job_in_state "$job" COMPLETED
    expect_pass cat "$job.out"
done
wait_until has_lease_holders

echo "A job can ask for shares, or for several GPUs with srun."
job=$(submit_job remote_gpu_20GiB:3,matlab "$hold")
wait_until is_ready "$job"
has_lease_holders "slurm-$job" "slurm-$job" "slurm-$job"

echo "A cancelled job releases its leases."
scancel "$job"
wait_until has_lease_holders
run_as_user timeout 120 srun --licenses=remote_gpu:2 ./demo | expect_pass cat
wait_until has_lease_holders

echo "So does a job that crashes and leaves a process running."
job=$(submit_job remote_gpu "($hold) & until [ -e crash ]; do sleep 0.1; done; kill -SEGV \$\$")
wait_until is_ready "$job"
has_lease_holders "slurm-$job"
touch crash
wait_until is_job_in_state "$job" FAILED
wait_until has_lease_holders

echo "So does a job that is cancelled while its prolog waits for a GPU that is in use outside Slurm."
outboard gpu lease outsider --gpus 2 --term 600 >/dev/null
job=$(submit_job remote_gpu ./demo)
wait_until pgrep -f 'outboard slurm prolog' >/dev/null
scancel "$job"
outboard gpu release outsider >/dev/null
wait_until is_job_in_state "$job" CANCELLED
wait_until eval '! pgrep -f "outboard slurm" >/dev/null'
has_lease_holders

echo "A job that asked for no GPU gets none."
job=$(submit_job matlab ./demo)
wait_until is_job_in_state "$job" FAILED
grep -q "tenant.pem.*Permission denied" "$job.out"

echo "A job cannot use another job's devices, and its key is deleted when it ends."
owner=$(submit_job remote_gpu "$hold")
wait_until is_ready "$owner"
[ "$(stat -c %U:%a "/run/outboard-slurm/$owner/key.pem")" = nobody:600 ]
job=$(submit_job remote_gpu "OUTBOARD_LEASE=slurm-$owner ./demo")
wait_until is_job_in_state "$job" FAILED
grep -q "slurm-$owner holds no lease" "$job.out"
scancel "$owner"
wait_until has_lease_holders
wait_until test ! -e "/run/outboard-slurm/$owner"

echo "Syncing keeps a running job's lease, and releases one whose epilog never ran."
job=$(submit_job remote_gpu "$hold")
wait_until is_ready "$job"
outboard gpu lease slurm-9999 --gpus 1 --term 600 --identity /etc/outboard/tenant.pem >/dev/null
has_lease_holders "slurm-$job" slurm-9999
outboard slurm sync >/dev/null
has_lease_holders "slurm-$job"
scancel "$job"
wait_until has_lease_holders
echo "All passed, with $(slurmd --version)."
