#!/usr/bin/env bash
# Start Ray on this node: `start.sh head` or `start.sh worker`. RECSIMU_RAY_OPTIONS adds options to `ray start`.
set -euo pipefail

export PATH="$HOME/.recsimu/venv/bin:$PATH"
export RAY_AUTH_MODE=token
# Ray sends one report even with usage statistics disabled. An empty URL makes that fail before it connects.
export RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=
# Autoscaler v2 never starts the workers of the `local` provider.
export RAY_enable_autoscaler_v2=0
# At Ray's default niceness of 15, any other process starves the workers. Idle threads must sleep, not spin.
export RAY_worker_niceness="${RAY_worker_niceness:-0}" OMP_WAIT_POLICY="${OMP_WAIT_POLICY:-PASSIVE}"
ulimit -n "$(ulimit -Hn)" || true

# Use the address that SSH connected to. By default Ray uses that of the interface with the route to the internet.
read -r _ _ address _ <<<"$SSH_CONNECTION"
read -ra options <<<"${RECSIMU_RAY_OPTIONS:-}"
case "$1" in
    head) options+=(--head --port=6379 --dashboard-host=127.0.0.1 --autoscaling-config="$HOME/ray_bootstrap_config.yaml") ;;
    worker) options+=(--address="$RAY_HEAD_IP:6379") ;;
esac

ray stop
ray start --node-ip-address="$address" "${options[@]}"
