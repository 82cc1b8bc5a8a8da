# A Ray cluster on AWS that grows with the work, on spot workers. Fill in the two places in capitals, then:
#
#     ray up cluster-aws.yaml
#
# docs/cluster.md says how to get both, and how to send the cluster a run.
cluster_name: recsimu
max_workers: 10
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-east-1
  # `ray down` deletes the machines and their disks, which hold your log, instead of stopping them.
  # Give runs `--out s3://BUCKET/PATH`, or their results are deleted too.
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

auth_mode: token

head_node_type: head
available_node_types:
  head:
    resources: {}
    node_config: &machine
      InstanceType: m7i.2xlarge
      # Ubuntu 26.04, for its Python 3.14; with NVIDIA's driver if you use the GPU group.
      ImageId: IMAGE_ID
      # Given no group, Ray makes one that opens SSH to the world.
      SecurityGroupIds: [SECURITY_GROUP_ID]
      MetadataOptions: {HttpTokens: required}
      BlockDeviceMappings:
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 150, VolumeType: gp3, Encrypted: true}
  cpu:
    min_workers: 0
    max_workers: 8
    resources: {}
    node_config:
      <<: *machine
      InstanceType: c7i.4xlarge
      InstanceMarketOptions: {MarketType: spot}
  gpu:
    # Raise both to use GPUs. Work asks for a GPU only if the cluster has one when that stage begins.
    min_workers: 0
    max_workers: 0
    resources: {}
    node_config:
      <<: *machine
      InstanceType: g5.2xlarge
      InstanceMarketOptions: {MarketType: spot}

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

initialization_commands:
  - cloud-init status --wait || true
  - sudo apt-get update -q && sudo apt-get -o DPkg::Lock::Timeout=300 install -qy python3-venv
setup_commands: [bash ~/.recsimu/source/cluster/setup.sh]
head_setup_commands: [bash ~/.recsimu/source/cluster/setup.sh boto3]
head_start_ray_commands: [bash ~/.recsimu/source/cluster/start.sh head]
worker_start_ray_commands: [bash ~/.recsimu/source/cluster/start.sh worker]
