"""Simulated hosts, each with a separate address, PID namespace, /tmp and home directory. The servers run sshd.

Call `build_hosts` as root, inside dedicated network, mount and PID namespaces. Destroying those cleans everything up.
"""

import os
import shlex
import signal
import subprocess
import sys
import sysconfig
import time
import venv
from dataclasses import dataclass
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
USER = "team"
HOME = "/tmp/home"
SUBNET_PREFIX = "192.0.2"
UNSHARE_COMMAND = ["unshare", "--pid", "--fork", "--mount-proc", "--uts", "--ipc"]

SSHD_CONFIG = f"""
HostKey {HOME}/.ssh/host_key
PidFile none
PermitRootLogin prohibit-password
StrictModes no
UsePAM no
"""
# pip inverts `no-build-isolation` in a config file, so this disables isolation and uses the installed hatchling.
PIP_CONFIG = """
[global]
no-index = true
no-build-isolation = false
disable-pip-version-check = true
"""


@dataclass
class Host:
    name: str
    address: str
    home: Path
    """The path of its home directory outside its mount namespace."""
    init_pid: int
    """The init process of its PID namespace."""

    def build_command(self, script):
        environment = [f"HOME={HOME}", f"PATH={Path(sys.executable).parent}:/usr/bin:/bin", "LANG=C.UTF-8"]
        nsenter_command = ["nsenter", f"--target={self.init_pid}", "--net", "--mount", "--pid", "--uts", "--ipc"]
        return [*nsenter_command, "env", "-i", *environment, "bash", "-ec", f"cd; {script}"]

    def run_shell(self, script, timeout=180):
        process = subprocess.run(
            self.build_command(script), stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=timeout
        )
        if process.returncode:
            raise RuntimeError(f"{self.name}: {script}\n{process.stdout[-4000:]}\n{process.stderr[-4000:]}")
        return process.stdout

    def kill_processes(self):
        """Kill the init process, and with it every process of the host, including sshd."""
        os.kill(self.init_pid, signal.SIGKILL)


def build_hosts(work_directory, server_names):
    """Return a client named laptop, which holds the only private key, then the servers. Their subnet has no gateway."""
    passwd_text = f"{USER}:*:0:0::{HOME}:/bin/bash\nsshd:*:100:65534::/run/sshd:/bin/false\n"
    Path(work_directory, "passwd").write_text(passwd_text)
    names = ["laptop", *server_names]
    addresses = {name: f"{SUBNET_PREFIX}.{10 + index}" for index, name in enumerate(names)}
    host_entries = "".join(f"{address} {name}\n" for name, address in addresses.items())
    Path(work_directory, "hosts").write_text("127.0.0.1 localhost\n" + host_entries)
    _run_shell(f"""
        mount -t tmpfs tmpfs /run; mkdir /run/sshd
        ip link add switch type bridge; ip link set switch up
        ssh-keygen -q -t ed25519 -N '' -f {work_directory}/key
    """)
    laptop, *servers = (_boot_host(work_directory, name, addresses[name]) for name in names)
    _run_shell(f"cp {work_directory}/key {laptop.home}/.ssh/recsimu")
    for server in servers:
        _install_dependencies(server, Path(work_directory, "key.pub").read_text())
    return laptop, *servers


def _boot_host(work_directory, name, address):
    host_tmp = Path(work_directory, name)
    (host_tmp / "home/.ssh").mkdir(parents=True)
    # Python or the checkout may be under /tmp, which the host's /tmp is mounted over.
    preserved_paths = sorted(
        path for path in (CHECKOUT, Path(sys.prefix), Path(sys.base_prefix)) if path.is_relative_to("/tmp")
    )
    mounts = [(path, host_tmp / path.relative_to("/tmp")) for path in preserved_paths]
    for _, target in mounts:
        target.mkdir(parents=True, exist_ok=True)
    mounts += [
        (f"{work_directory}/passwd", "/etc/passwd"),
        (f"{work_directory}/hosts", "/etc/hosts"),
        (host_tmp, "/tmp"),
    ]
    _run_shell(f"""
        ip netns add {name}
        ip link add {name} type veth peer name lan netns {name}
        ip link set {name} master switch up
        ip -n {name} address add {address}/24 dev lan; ip -n {name} link set lan up; ip -n {name} link set lo up
    """)
    boot_commands = [
        f"hostname {name}",
        "mount --bind /dev/null /etc/resolv.conf",
        "mount -t tmpfs tmpfs /dev/shm",
        *(shlex.join(["mount", "--rbind", str(source), str(target)]) for source, target in mounts),
        "touch /tmp/booted",
        # As the init process, this shell must reap orphans.
        "sleep infinity & wait",
    ]
    namespace_command = ["nsenter", f"--net=/run/netns/{name}", *UNSHARE_COMMAND]
    parent = subprocess.Popen(
        [*namespace_command, "bash", "-ec", "\n".join(boot_commands)], stderr=subprocess.PIPE, text=True
    )
    while not (host_tmp / "booted").exists():
        if parent.poll() is not None:
            raise RuntimeError(f"{name} did not boot: {parent.stderr.read()}")
        time.sleep(0.02)
    init_pid = int(subprocess.check_output(["pgrep", "-P", str(parent.pid)]))
    return Host(name=name, address=address, home=host_tmp / "home", init_pid=init_pid)


def _install_dependencies(server, public_key):
    """No package index is reachable, so a server starts with this environment's libraries, but without recsimu."""
    home = server.home
    venv.create(home / ".recsimu/venv", symlinks=True)
    (site_packages,) = home.glob(".recsimu/venv/lib/python*/site-packages")
    files = {
        site_packages / "libraries.pth": sysconfig.get_path("purelib"),
        home / ".recsimu/venv/bin/ray": (
            f"#!{HOME}/.recsimu/venv/bin/python\nimport sys\nfrom ray.scripts.scripts import main\nsys.exit(main())\n"
        ),
        home / ".config/pip/pip.conf": PIP_CONFIG,
        home / ".ssh/authorized_keys": public_key,
        home / ".ssh/sshd_config": SSHD_CONFIG,
        # All hosts share this machine's cores and memory.
        home / ".bashrc": "export RECSIMU_RAY_OPTIONS='--num-cpus=1 --object-store-memory=500000000'\n",
    }
    for file, text in files.items():
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
    (home / ".recsimu/venv/bin/ray").chmod(0o755)
    server.run_shell("ssh-keygen -q -t ed25519 -N '' -f .ssh/host_key; /usr/sbin/sshd -f ~/.ssh/sshd_config")


def _run_shell(script):
    subprocess.run(["bash", "-ec", script], check=True)
