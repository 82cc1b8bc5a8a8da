"""cluster-aws.yaml against moto: Ray's launcher parses it, then creates and terminates instances that never boot."""

import copy
from pathlib import Path
from types import SimpleNamespace

import boto3
import pytest
import yaml
from cluster.fake_aws import start_fake_aws
from ray.autoscaler._private import commands
from ray.autoscaler._private.aws import config as aws_config
from ray.autoscaler._private.providers import _get_node_provider
from ray.autoscaler.tags import TAG_RAY_NODE_KIND, TAG_RAY_USER_NODE_TYPE

CHECKOUT = Path(__file__).parents[2]
LOCAL_CONFIG = yaml.safe_load((CHECKOUT / "cluster.yaml").read_text())
AWS_CONFIG = yaml.safe_load((CHECKOUT / "cluster-aws.yaml").read_text())


@pytest.fixture(scope="module")
def ec2():
    with start_fake_aws():
        yield boto3.Session().resource("ec2")


@pytest.fixture(scope="module")
def security_group(ec2):
    return ec2.create_security_group(GroupName="recsimu", Description="recsimu")


@pytest.fixture(scope="module")
def config(ec2, security_group, tmp_path_factory):
    """cluster-aws.yaml with its placeholders replaced, after the bootstrap that `ray up` runs before launching."""
    image = next(iter(ec2.images.limit(1)))
    text = (CHECKOUT / "cluster-aws.yaml").read_text()
    raw_config = yaml.safe_load(text.replace("IMAGE_ID", image.id).replace("SECURITY_GROUP_ID", security_group.id))
    with pytest.MonkeyPatch.context() as patch:
        # Ray writes the new SSH key to the home directory, and sleeps 30 s for IAM changes to propagate.
        patch.setenv("HOME", str(tmp_path_factory.mktemp("home")))
        patch.setattr(aws_config, "time", SimpleNamespace(sleep=lambda seconds: None))
        patch.chdir(CHECKOUT)
        return commands._bootstrap_config(raw_config, no_config_cache=True)


def test_local_and_aws_configs_share_setup_and_start_commands():
    keys = ["auth_mode", "file_mounts", "setup_commands", "head_start_ray_commands", "worker_start_ray_commands"]
    assert {key: AWS_CONFIG[key] for key in keys} == {key: LOCAL_CONFIG[key] for key in keys}
    assert AWS_CONFIG["auth_mode"] == "token"
    assert [source for source in AWS_CONFIG["file_mounts"].values() if not (CHECKOUT / source).exists()] == []


def test_ray_defaults_add_no_nightly_wheel_or_public_dashboard(config):
    lines = [line for key, value in config.items() if key.endswith("_commands") for line in value]
    assert any("setup.sh" in line for line in lines)
    assert not any("ray-wheels" in line or "0.0.0.0" in line for line in lines)


def test_security_groups_allow_no_ip_range(config, ec2):
    rules = [rule for group in ec2.security_groups.all() for rule in group.ip_permissions]
    assert [rule for rule in rules if rule["IpRanges"]] == []


def test_autoscaler_detects_the_resources_of_each_node_type(config):
    resources = {name: node_type["resources"] for name, node_type in config["available_node_types"].items()}
    assert (resources["cpu"]["CPU"], resources["gpu"]["GPU"]) == (16, 1)


def test_head_and_spot_workers_are_created_and_terminated(config, ec2, security_group):
    provider = _get_node_provider(config["provider"], config["cluster_name"], use_cache=False)
    instances = {}
    for name, node_type in config["available_node_types"].items():
        node_config = copy.deepcopy(node_type["node_config"]) | (config["head_node"] if name == "head" else {})
        tags = {TAG_RAY_NODE_KIND: "head" if name == "head" else "worker", TAG_RAY_USER_NODE_TYPE: name}
        (instance_id,) = provider.create_node(node_config, tags, 1)
        instances[name] = ec2.Instance(instance_id)

    lifecycles = {name: instance.instance_lifecycle for name, instance in instances.items()}
    assert lifecycles == {"head": None, "cpu": "spot", "gpu": "spot"}
    group_ids = {group["GroupId"] for instance in instances.values() for group in instance.security_groups}
    assert group_ids == {security_group.id}
    assert instances["head"].iam_instance_profile

    provider.terminate_nodes(provider.non_terminated_nodes({}))
    assert {ec2.Instance(instance.id).state["Name"] for instance in instances.values()} == {"terminated"}
