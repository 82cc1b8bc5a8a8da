"""Run the real `ray up cluster.yaml` on three simulated hosts, submit a run, kill a worker, and check the results.

    python tests/cluster/prove.py

Needs Linux, root, recsimu's `test` extra, and Debian's openssh-server, openssh-client, rsync, iproute2, procps and
util-linux. It needs no network: everything runs in namespaces that have no external route and end with this script.
"""

import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time

import pyarrow.csv
from hosts import CHECKOUT, HOME, USER, build_hosts

from recsimu.worlds.catalog import WORLDS
from recsimu.worlds.figures import BUILT_IN_POLICY_KINDS
from recsimu.worlds.table import table_of

REQUIRED_TOOLS = ("/usr/sbin/sshd", "ssh", "ssh-keygen", "rsync", "ip", "ss", "pgrep", "unshare", "nsenter")
UNSHARE_COMMAND = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
TRIAL_COUNT = 12
AGENT_STEP_COUNT = 200_000
REQUESTED_WORKER_COUNT = 4
"""One more than the cluster has CPUs."""
BASE_RUN_CONFIG = "[simulator]\nmembers = 2\npasses = 2\n[job]\nepisodes = 50\nhorizon = 10\n"
RAY_COMMAND = f"cd {CHECKOUT}; ray"
CLUSTER_CONFIG = f"{HOME}/cluster.yaml"
DASHBOARD_PORT = 8265
DASHBOARD_OPTION = f"--address http://127.0.0.1:{DASHBOARD_PORT}"
NODE_PYTHON = ".recsimu/venv/bin/python"
JOIN_PROGRAM = """
from recsimu.runtime import ray_session

with ray_session("{address}:6379"):
    import ray

    print("alive nodes:", sum(node["Alive"] for node in ray.nodes()))
"""
JOB_TIMEOUT_SECONDS = 600

start_time = time.monotonic()
check_results = []


def record_check(description, passed, details=""):
    check_results.append(bool(passed))
    status = "ok" if passed else "FAILED"
    print(f"{time.monotonic() - start_time:4.0f} s  {status}  {description}  {details}".rstrip(), flush=True)


def wait_until(description, condition, timeout_seconds=120):
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"Timed out after {timeout_seconds} s waiting for {description}.")
        time.sleep(0.3)


def start_cluster(laptop, head, workers):
    config_text = (
        (CHECKOUT / "cluster.yaml")
        .read_text()
        .replace("HEAD_ADDRESS", head.address)
        .replace("USER_NAME", USER)
        .replace("WORKER_ADDRESSES", ", ".join(worker.address for worker in workers))
    )
    (laptop.home / "cluster.yaml").write_text(config_text)
    laptop.run_shell(f"{RAY_COMMAND} up --yes {CLUSTER_CONFIG}")
    wait_until("the workers to join", lambda: all(worker.run_shell("pgrep -x raylet || true") for worker in workers))
    package_paths = [
        worker.run_shell(f"{NODE_PYTHON} -c 'import recsimu; print(recsimu.__file__)'") for worker in workers
    ]
    record_check(
        "ray up installs this checkout and starts Ray on every node",
        all(f"{HOME}/.recsimu" in path for path in package_paths),
    )


def list_listening_addresses(host):
    local_address_column = 3
    return {line.split()[local_address_column] for line in host.run_shell("ss -Hltn").splitlines()}


def get_dashboard_addresses(host):
    return {address for address in list_listening_addresses(host) if address.endswith(f":{DASHBOARD_PORT}")}


def check_access_control(laptop, head, worker):
    record_check("the dashboard listens on loopback", get_dashboard_addresses(head) == {f"127.0.0.1:{DASHBOARD_PORT}"})

    tunnel_command = laptop.build_command(f"{RAY_COMMAND} dashboard {CLUSTER_CONFIG} >~/dashboard.log 2>&1")
    subprocess.Popen(tunnel_command, stdin=subprocess.PIPE)
    wait_until("the tunnel to the dashboard", lambda: get_dashboard_addresses(laptop))
    output = laptop.run_shell(f"RAY_AUTH_TOKEN=another ray job list {DASHBOARD_OPTION} 2>&1 || echo refused")
    record_check("the dashboard rejects a wrong token", "refused" in output and "token" in output)

    join_arguments = f"-c {shlex.quote(JOIN_PROGRAM.format(address=head.address))} 2>&1 | tail -n 1"
    output = worker.run_shell(f"RAY_AUTH_TOKEN=another {NODE_PYTHON} {join_arguments}")
    record_check("the head rejects a wrong token", "InputError" in output and "token" in output)
    output = worker.run_shell(f"{NODE_PYTHON} {join_arguments}")
    record_check("a program on a worker joins by address", "alive nodes: 3" in output, output.strip())
    output = laptop.run_shell(f"python {join_arguments}")
    record_check("a program outside the cluster is told to submit a job", "ray job submit" in output)


def upload_file(laptop, source, destination):
    laptop.run_shell(f"{RAY_COMMAND} rsync-up {CLUSTER_CONFIG} {source} {destination}")


def submit_job(laptop, entrypoint):
    command = laptop.build_command(f"ray job submit {DASHBOARD_OPTION} -- {entrypoint} >job.log 2>&1")
    return subprocess.Popen(command, stdin=subprocess.DEVNULL)


def wait_for_job(laptop, job):
    """Return the job's output."""
    exit_status = job.wait(timeout=JOB_TIMEOUT_SECONDS)
    output = (laptop.home / "job.log").read_text()
    if exit_status:
        raise RuntimeError(f"The job exited with status {exit_status}:\n{output}")
    return output


def upload_inputs(laptop):
    pyarrow.csv.write_csv(table_of(WORLDS["shop"](items=50).log(100, steps=60)), laptop.home / "events.csv")
    (laptop.home / "small.toml").write_text(BASE_RUN_CONFIG + f"env_runners = {REQUESTED_WORKER_COUNT}\n")
    for name in ("events.csv", "small.toml"):
        upload_file(laptop, f"{HOME}/{name}", name)
    upload_file(laptop, "tests/cluster/pause_plugin.py", "pause_plugin.py")


def run_job_with_worker_failure(laptop, head, failing_worker):
    flags = f"--config small.toml --plugin pause_plugin --trials {TRIAL_COUNT} --agent-steps {AGENT_STEP_COUNT}"
    job = submit_job(laptop, f"recsimu run events.csv --out run {flags}")
    pause_file = head.home / "paused"
    wait_until(
        "an env runner on every node",
        lambda: job.poll() is not None or pause_file.exists(),
        timeout_seconds=JOB_TIMEOUT_SECONDS,
    )
    if not pause_file.exists():
        raise RuntimeError(f"The job ended before every node had sampled:\n{wait_for_job(laptop, job)}")
    status = head.run_shell(".recsimu/bin/ray status")
    record_check("the autoscaler sees the demand for one more worker", "1+ pending tasks/actors" in status)
    failing_worker.kill_processes()
    step_count = int(pause_file.read_text())
    pause_file.unlink()
    record_check("a worker is killed during training", step_count < AGENT_STEP_COUNT, f"after {step_count} DQN steps")
    wait_for_job(laptop, job)


def check_run_outputs(laptop, surviving_hosts, failed_worker):
    run_directory = laptop.home / "run"
    laptop.run_shell(f"{RAY_COMMAND} rsync-down {CLUSTER_CONFIG} run/ {HOME}/run/")
    summary = json.loads((run_directory / "summary.json").read_text())
    record_check(
        "the run completes every trial and step",
        summary["trials"] == TRIAL_COUNT and min(summary["agent_steps"].values()) >= AGENT_STEP_COUNT,
        summary["seconds"],
    )
    saved_policies = {directory.name for directory in (run_directory / "policies").iterdir()}
    record_check(
        "the run has five policies and a report",
        saved_policies & set(summary["policies"]) == set(BUILT_IN_POLICY_KINDS)
        and (run_directory / "report.html").exists(),
    )
    record_check("the run has no pickle", not list(run_directory.rglob("*.pkl")))
    counts_by_node = summary["nodes"]
    active_nodes = {node for node, counts in counts_by_node.items() if counts["trials"] and counts["agent_steps"]}
    record_check(
        "every node ran trials and sampled steps",
        active_nodes == {host.address for host in (*surviving_hosts, failed_worker)},
        counts_by_node,
    )
    record_check(
        "every surviving node ran evaluation episodes",
        all(counts_by_node[host.address]["episodes"] for host in surviving_hosts),
    )


def check_job_threads(laptop):
    upload_file(laptop, "tests/cluster/threads_job.py", "job.py")
    output = wait_for_job(laptop, submit_job(laptop, "python job.py"))
    record_check("a submitted job reads logs on every core", "uses every core: True" in output)


def stop_cluster(laptop, head, worker):
    laptop.run_shell(f"{RAY_COMMAND} down --yes {CLUSTER_CONFIG}")
    ssh_command = "ssh -i ~/.ssh/recsimu -o StrictHostKeyChecking=accept-new"
    laptop.run_shell(f"{ssh_command} {USER}@{worker.address} .recsimu/bin/ray stop")
    leaked_processes = "".join(
        host.run_shell("pgrep -a -r R,S,D 'raylet|gcs_server|ray::|python' || true") for host in (head, worker)
    )
    record_check("no Ray process outlives the cluster", not leaked_processes, leaked_processes)


def run_checks(work_directory):
    laptop, head, surviving_worker, failing_worker = build_hosts(work_directory, ["head", "worker-1", "worker-2"])
    try:
        start_cluster(laptop, head, [surviving_worker, failing_worker])
        check_access_control(laptop, head, surviving_worker)
        upload_inputs(laptop)
        run_job_with_worker_failure(laptop, head, failing_worker)
        check_run_outputs(laptop, [head, surviving_worker], failing_worker)
        check_job_threads(laptop)
        stop_cluster(laptop, head, surviving_worker)
    except (RuntimeError, TimeoutError, subprocess.TimeoutExpired) as error:
        record_check("all steps complete without an exception", False, f"\n{error}")
        print(head.run_shell("tail -n 30 /tmp/ray/session_latest/logs/monitor.{out,err,log} 2>&1 || true"))
    print(f"{check_results.count(True)} passed, {check_results.count(False)} failed")
    return 0 if all(check_results) else 1


def main():
    if os.getpid() == 1 and sys.argv[1:2] == ["--inside"]:
        return run_checks(sys.argv[2])
    missing_requirements = [tool for tool in REQUIRED_TOOLS if not shutil.which(tool)]
    if os.geteuid() != 0:
        missing_requirements.append("root")
    if missing_requirements:
        sys.exit(f"{__doc__}\nMissing: {', '.join(missing_requirements)}.")
    # Each host mounts a private /tmp, so a work directory under /tmp hides the other hosts' files from it.
    with tempfile.TemporaryDirectory(prefix="recsimu-cluster-", dir="/tmp") as work_directory:
        command = [*UNSHARE_COMMAND, sys.executable, __file__, "--inside", work_directory]
        return subprocess.run(command).returncode


if __name__ == "__main__":
    sys.exit(main())
