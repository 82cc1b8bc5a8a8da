# A Ray cluster on your own Linux machines. Fill in the three values in capitals, then from this directory:
#
#     ray up cluster.yaml
#
# docs/cluster.md says what the machines need, and how to send them a run.
cluster_name: recsimu

provider:
  type: local
  head_ip: HEAD_ADDRESS
  worker_ips: [WORKER_ADDRESSES]

auth:
  ssh_user: USER_NAME
  # The head needs it to reach the workers, so `ray up` copies it there: make a key for this cluster alone.
  ssh_private_key: ~/.ssh/recsimu

auth_mode: token

# The code is named piece by piece, so that logs and results in this directory stay here.
file_mounts:
  ~/.recsimu/source/recsimu: recsimu
  ~/.recsimu/source/tune: tune
  ~/.recsimu/source/rllib_agents: rllib_agents
  ~/.recsimu/source/cluster: cluster
  ~/.recsimu/source/pyproject.toml: pyproject.toml
  ~/.recsimu/source/constraints.txt: constraints.txt
  ~/.recsimu/source/README.md: README.md
  ~/.recsimu/source/.python-version: .python-version
rsync_exclude: [__pycache__]

setup_commands: [bash ~/.recsimu/source/cluster/setup.sh]
head_start_ray_commands: [bash ~/.recsimu/source/cluster/start.sh head]
worker_start_ray_commands: [bash ~/.recsimu/source/cluster/start.sh worker]
