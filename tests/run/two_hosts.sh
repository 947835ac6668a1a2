#!/usr/bin/env bash
# Usage, in new user, network, host-name, mount and pid namespaces: two_hosts.sh RANKS_PER_HOST PROGRAM [ARGS...]
# Runs torchrun on two "hosts" that a veth pair joins. Each records into a folder named after it.
set -euo pipefail

host() {
  local number=$1 ranks=$2
  shift 2
  hostname "host$number"
  ip link set lo up
  until ip link show "wire$number" >/dev/null 2>&1; do sleep 0.05; done
  ip address add "192.0.2.$((number + 1))/24" dev "wire$number"
  ip link set "wire$number" up
  GLOO_SOCKET_IFNAME=wire$number python -m torch.distributed.run --nnodes 2 --node-rank "$number" \
    --nproc-per-node "$ranks" --master-addr 192.0.2.1 --master-port 29500 \
    --no-python rankwise record --watch --out "host$number" "$@" || echo "host$number: torchrun exited with $?"
}
export -f host

# PyTorch looks up its peers' names, and these hosts have no name server.
printf '127.0.0.1 localhost\n192.0.2.1 host0\n192.0.2.2 host1\n::ffff:192.0.2.1 host0\n::ffff:192.0.2.2 host1\n' >hosts
mount --bind hosts /etc/hosts

unshare --net --uts bash -euo pipefail -c 'touch apart; host "$@"' host 1 "$@" &
second=$!
until [[ -e apart ]]; do
  kill -0 $second
  sleep 0.05
done
ip link add name wire0 type veth peer name wire1 netns $second
host 0 "$@"
wait $second
