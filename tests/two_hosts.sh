#!/usr/bin/env bash
# Makes two "hosts" that a veth pair joins. Run it in new user, network, host-name, mount and pid namespaces:
#   two_hosts.sh torchrun RANKS_PER_HOST ARGS...    {host} in an argument is the host's name
#   two_hosts.sh mpirun RANKS_PER_HOST ARGS...
#   two_hosts.sh each 1 COMMAND...                  on both hosts at once; {number} in an argument is 0 or 1
#   two_hosts.sh slurm CPUS_PER_HOST COMMAND...     on the first host, with a Slurm cluster of both
set -euo pipefail
launcher=$1 ranks=$2
shift 2

# PyTorch looks up its peers' names, and these hosts have no name server.
printf '127.0.0.1 localhost\n192.0.2.1 host0\n192.0.2.2 host1\n::ffff:192.0.2.1 host0\n::ffff:192.0.2.2 host1\n' >hosts
mount --bind hosts /etc/hosts

unshare --net --uts bash -c 'touch apart; exec sleep infinity' &
second=$!
until [[ -e apart ]]; do
  kill -0 $second
  sleep 0.05
done
ip link add name wire type veth peer name wire netns $second

on() {
  local number=$1
  shift
  if ((number == 0)); then "$@"; else nsenter --target $second --net --uts "$@"; fi
}
for number in 0 1; do
  on $number hostname "host$number"
  on $number ip link set lo up
  on $number ip address add "192.0.2.$((number + 1))/24" dev wire
  on $number ip link set wire up
done
export GLOO_SOCKET_IFNAME=wire

if [[ $launcher == mpirun ]]; then
  printf '#!/bin/sh\nshift\nexec nsenter --target %s --net --uts sh -c "$*"\n' $second >remote_shell
  chmod +x remote_shell
  exec mpirun --allow-run-as-root --oversubscribe --bind-to none --mca plm_rsh_agent "$PWD/remote_shell" \
    --mca pml ob1 --mca btl self,vader,tcp --host "host0:$ranks,host1:$ranks" -n $((2 * ranks)) "$@"
fi
if [[ $launcher == slurm ]]; then
  export SLURM_CONF=$TMPDIR/slurm.conf
  printf '%s\n' ClusterName=test SlurmctldHost=host0 AuthType=auth/none CredType=cred/none MpiDefault=none \
    ProctrackType=proctrack/linuxproc SelectType=select/cons_tres SlurmdParameters=config_overrides \
    "StateSaveLocation=$TMPDIR" "SlurmdSpoolDir=$TMPDIR/%n" "SlurmctldPidFile=$TMPDIR/pid" \
    "SlurmdPidFile=$TMPDIR/%n.pid" "NodeName=host[0-1] CPUs=$ranks" "PartitionName=all Nodes=ALL Default=YES" \
    >"$SLURM_CONF"
  slurmctld -D 2>"$TMPDIR/slurmctld.log" &
  for number in 0 1; do
    on $number slurmd -D 2>"$TMPDIR/slurmd$number.log" &
  done
  timeout 30 bash -c 'until [[ $(sinfo -h -t idle -o %D) == 2 ]]; do sleep 0.2; done' || cat "$TMPDIR"/slurm*.log
  exec "$@"
fi
if [[ $launcher == torchrun ]]; then
  set -- python -m torch.distributed.run --nnodes 2 --node-rank '{number}' --nproc-per-node "$ranks" \
    --master-addr 192.0.2.1 --master-port 29500 "$@"
fi
agents=()
for number in 0 1; do
  words=("${@//\{host\}/host$number}")
  on $number "${words[@]//\{number\}/$number}" &
  agents+=($!)
done
status=0
for agent in "${agents[@]}"; do
  wait "$agent" || status=$?
done
exit $status
