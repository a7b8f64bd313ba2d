#!/usr/bin/env bash
# Trains and generates across two network namespaces, then kills a rank and cuts the link.
# It needs root and iproute2, and removes what it makes.
set -euo pipefail
cd "$(dirname "$0")/.."
work=$(mktemp -d)
trap 'for n in 0 1; do ip netns pids moekit$n | xargs -r kill -9; ip netns del moekit$n; done; rm -r "$work"' EXIT

for n in 0 1; do ip netns add moekit$n; done
ip link add wire netns moekit0 type veth peer name wire netns moekit1
for n in 0 1; do
  ip -n moekit$n address add 10.77.0.$((n + 1))/24 dev wire
  ip -n moekit$n link set wire up
  ip -n moekit$n link set lo up
done

# on_both LOG TORCHRUN_OPTIONS COMMAND...
on_both() {
  for n in 0 1; do
    ip netns exec moekit$n env GLOO_SOCKET_IFNAME=wire torchrun --nnodes 2 --nproc-per-node 1 \
      --rdzv-backend c10d --rdzv-endpoint 10.77.0.1 --rdzv-conf is_host=$((n == 0)) \
      --local-addr 10.77.0.$((n + 1)) $2 -m moekit "${@:3}" >"$work/$1.$n" 2>&1 &
  done
}
train() {
  on_both "$1" "$2" train --data LICENSE --width 64 --vocab-size 300 --context 64 --steps 150 \
    --save-every 10 --threads 1 --expert-parallel 2 --timeout 20 --out "$work/$1"
}
await_step() {
  until [ "$(cat "$work/$1/metrics.jsonl" 2>/dev/null | wc -l)" -ge "$2" ]; do sleep 0.05; done
}

train uninterrupted ""
wait
echo "Uninterrupted: $(sha256sum <"$work/uninterrupted/model.safetensors")"

on_both generated "" generate "Licensed under" -m "$work/uninterrupted" --max-tokens 8 --expert-parallel 2
wait
grep -h -A1 "on each of 2 ranks" "$work"/generated.?

train killed "--max-restarts 1"
await_step killed 25
pkill -9 -P "$!"
wait
grep -h "^error\|^Resuming" "$work"/killed.?
echo "Killed and restarted: $(sha256sum <"$work/killed/model.safetensors")"

train cut ""
await_step cut 25
ip -n moekit1 link set wire down
SECONDS=0
until [ "$(cat "$work"/cut.? | grep -c ^error)" = 2 ]; do sleep 0.2; done
echo "The link was cut. After $SECONDS s:"
grep -h "^error" "$work"/cut.?
