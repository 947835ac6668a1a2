#!/usr/bin/env bash
# Makes two "hosts" that a veth pair joins. Run it in new user, network, host-name, mount and pid namespaces:
#   two_hosts.sh torchrun RANKS_PER_HOST ARGS...    {host} in an argument is the host's name
#   two_hosts.sh mpirun RANKS_PER_HOST ARGS...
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
agents=()
for number in 0 1; do
  on $number python -m torch.distributed.run --nnodes 2 --node-rank $number --nproc-per-node "$ranks" \
    --master-addr 192.0.2.1 --master-port 29500 "${@//\{host\}/host$number}" &
  agents+=($!)
done
status=0
for agent in "${agents[@]}"; do
  wait "$agent" || status=$?
done
exit $status
