# Sourced by the scripts that run on two hosts: network namespaces, joined by a veth pair, which go when the script ends.
# RATE, if set, shapes the link.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
if [ "$(id -u)" != 0 ] || ! command -v ip >/dev/null || ! command -v tc >/dev/null; then
  echo "${0##*/} makes network namespaces: run it as root, with iproute2 installed" >&2
  exit 2
fi
"$root/scripts/setup"

addresses=(10.77.0.1 10.77.0.2) namespaces=()
clean_up() {
  for process in $(jobs -p); do kill "$process" 2>/dev/null || true; done
  wait
  # The veth pair and its shaping go with the namespaces.
  for namespace in "${namespaces[@]}"; do ip netns delete "$namespace"; done
}
trap clean_up EXIT
trap 'exit 130' INT TERM

for host in 0 1; do
  ip netns add "recplug-$$-$host"
  namespaces+=("recplug-$$-$host")
done
ip link add link0 netns "${namespaces[0]}" type veth peer link0 netns "${namespaces[1]}"
for host in 0 1; do
  ip -n "${namespaces[host]}" address add "${addresses[host]}/24" dev link0
  ip -n "${namespaces[host]}" link set lo up
  ip -n "${namespaces[host]}" link set link0 up
  if [ -n "${RATE:-}" ]; then
    tc -n "${namespaces[host]}" qdisc add dev link0 root tbf rate "$RATE" burst 512kb latency 100ms
  fi
done

# start_on HOST COMMAND...: starts it in the background, on CPU.
start_on() {
  GLOO_SOCKET_IFNAME=link0 OMP_NUM_THREADS=1 CUDA_VISIBLE_DEVICES='' ip netns exec "${namespaces[$1]}" "${@:2}" &
}

# The first failure ends the script, and the other host's command with it.
wait_for_both() {
  wait -n
  wait -n
}
