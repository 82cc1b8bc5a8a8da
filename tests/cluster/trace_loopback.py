"""Check that a command binds and connects only to loopback, and leaks no process.

    python tests/cluster/trace_loopback.py COMMAND...

The command runs under strace, in new network and PID namespaces with no external route. Needs Linux, strace,
iproute2, and root or unprivileged user namespaces.
"""

import ipaddress
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

UNSHARE_COMMAND = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
TRACED_SYSCALLS = "bind,connect,listen,sendto,sendmsg,sendmmsg"
STRACE_COMMAND = ["strace", "-D", "-f", "--seccomp-bpf", "-qq", "-yy", "-s0", "-esignal=none"]
ADDRESS_PATTERN = re.compile(r'inet_addr\("([^"]+)"\)|inet_pton\(AF_INET6, "([^"]+)"')
WILDCARD_LISTEN_PATTERN = re.compile(r"listen\(\d+<TCP(?:v6)?:\[(?:0\.0\.0\.0:\d+|\[::\]:\d+|\d+)\]>")

# Both ends of this veth pair are inside the namespace. A program that looks up the host's address therefore finds a
# non-loopback one, and any use of it appears in the trace.
NETWORK_SETUP_SCRIPT = """
ip link set lo up
ip link add lan type veth peer name nowhere
ip address add 192.0.2.2/24 dev lan
ip link set lan up
ip link set nowhere up
ip route add default via 192.0.2.1
"""
# strace waits for every process that it traces, so the processes that outlive the command are listed inside the trace.
RUN_AND_LIST_SCRIPT = """
"$@"; status=$?
ps -e -o pid=,stat=,args= >"$0"
echo $status >"$0.status"
"""


def is_loopback(text):
    address = ipaddress.ip_address(text)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def find_violations(calls):
    """Return the system calls that contain a non-loopback address or listen on a wildcard address."""
    return [
        call
        for call in calls
        if WILDCARD_LISTEN_PATTERN.search(call)
        or not all(is_loopback(v4 or v6) for v4, v6 in ADDRESS_PATTERN.findall(call))
    ]


def find_leaked_processes(listing):
    rows = [line.split(None, 2) for line in listing.splitlines()]
    harness_commands = ("strace ", "ps -e ", "sh -c ")
    return [
        command for _, state, command in rows if not state.startswith("Z") and not command.startswith(harness_commands)
    ]


def main(command):
    if not command or not all(map(shutil.which, ("strace", "ip", "unshare", "ps"))):
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as directory:
        trace_file = Path(directory, "trace")
        process_file = Path(directory, "processes")
        strace_command = [*STRACE_COMMAND, f"-etrace={TRACED_SYSCALLS}", "-o", trace_file]
        traced_command = [*strace_command, "sh", "-c", RUN_AND_LIST_SCRIPT, process_file, *command]
        subprocess.run(
            [*UNSHARE_COMMAND, "sh", "-ec", NETWORK_SETUP_SCRIPT + 'exec "$@"', "sh", *traced_command], check=True
        )
        status = int(process_file.with_suffix(".status").read_text())
        calls = trace_file.read_text(errors="replace").splitlines()
        leaked_processes = find_leaked_processes(process_file.read_text())
    violations = find_violations(calls)
    print(*violations[:20], *(f"left running: {process}" for process in leaked_processes), sep=os.linesep)
    print(
        f"{sum(bool(ADDRESS_PATTERN.search(call)) for call in calls)} calls named an address, "
        f"{len(violations)} went beyond loopback; {len(leaked_processes)} processes left; exit status {status}"
    )
    return status or int(bool(violations or leaked_processes))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
