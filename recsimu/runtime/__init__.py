"""Starting or joining Ray, and distributing work over it.

Importing this package imports no Ray, and nothing has to be set before `import ray`. The settings of a local start
apply only during that start, so they never affect a program that calls `ray.init(address=...)` itself.
"""

from recsimu.runtime.cluster import LOOPBACK_ADDRESS, ClusterResources, get_cluster_resources, get_node_address
from recsimu.runtime.connection import ensure_ray, ray_session, resolve_cluster_address
from recsimu.runtime.parallel import MAX_RETRIES, map_over_cluster, parallel_map

__all__ = [
    "LOOPBACK_ADDRESS",
    "MAX_RETRIES",
    "ClusterResources",
    "ensure_ray",
    "get_cluster_resources",
    "get_node_address",
    "map_over_cluster",
    "parallel_map",
    "ray_session",
    "resolve_cluster_address",
]
