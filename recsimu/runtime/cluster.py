"""The resources of the Ray cluster, and this node's address in it."""

import math
from dataclasses import dataclass

from recsimu.runtime.connection import ray_session

LOOPBACK_ADDRESS = "127.0.0.1"
MAX_TASKS_PER_GPU = 8
"""Each task has a separate CUDA context, which uses GPU memory before any model is loaded."""


@dataclass(frozen=True)
class ClusterResources:
    """The total counts of CPUs, GPUs and nodes."""

    cpus: int
    gpus: int
    nodes: int

    def get_gpu_fraction(self, device: str = "auto") -> float:
        """Return the fraction of a GPU that a one-CPU task on `device` should request."""
        if device == "cpu" or not self.gpus:
            return 0.0
        cpus_per_gpu = max(math.ceil(self.cpus / self.gpus), 1)
        return 1 / min(cpus_per_gpu, MAX_TASKS_PER_GPU)

    def count_task_slots(self, gpu_fraction: float = 0.0) -> int:
        """Return how many one-CPU tasks can run concurrently if each requests `gpu_fraction` of a GPU."""
        if not gpu_fraction:
            return self.cpus
        return min(self.cpus, round(self.gpus / gpu_fraction))


def get_cluster_resources() -> ClusterResources:
    """Return the resources of all live nodes, whether in use or not."""
    import ray

    with ray_session():
        node_resources = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    return ClusterResources(
        cpus=int(sum(resources.get("CPU", 0) for resources in node_resources)),
        gpus=int(sum(resources.get("GPU", 0) for resources in node_resources)),
        nodes=len(node_resources),
    )


def get_node_address() -> str:
    """Return this machine's IP address in the cluster."""
    import ray

    # Without a running Ray, the lookup would open a socket to a public address.
    return ray.util.get_node_ip_address() if ray.is_initialized() else LOOPBACK_ADDRESS
