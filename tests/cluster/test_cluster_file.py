import json
import re
import shlex

import boto3
import yaml
from botocore.validate import validate_parameters

from tests.processes import ROOT

CONFIG = yaml.safe_load((ROOT / "ray_cluster.yaml").read_text())


def validate(service, operation, parameters):
    model = boto3.session.Session().client(service).meta.service_model
    validate_parameters(parameters, model.operation_model(operation).input_shape)


def test_the_file_leaves_none_of_rays_unsafe_defaults():
    from ray.autoscaler._private.util import validate_config

    validate_config(CONFIG)
    for node in CONFIG["available_node_types"].values():  # Ray's own check passes typos here
        validate("ec2", "RunInstances", node["node_config"] | {"MinCount": 1, "MaxCount": 1})
        assert {"ImageId", "IamInstanceProfile"} <= set(node["node_config"])
    assert CONFIG["provider"]["cache_stopped_nodes"] is False
    assert "--dashboard-host=127.0.0.1" in " ".join(CONFIG["head_start_ray_commands"])


def test_no_gpu_is_billed_unasked_or_at_the_full_price():
    assert re.fullmatch(CONFIG["provider"]["region"] + "[a-z]", CONFIG["provider"]["availability_zone"])
    for name, node in CONFIG["available_node_types"].items():
        if name != CONFIG["head_node_type"]:
            assert node["min_workers"] == 0
            assert node["max_workers"] == 0 or node["node_config"]["InstanceMarketOptions"] == {"MarketType": "spot"}


def test_ray_reads_each_setting_that_the_nodes_export():
    from ray.autoscaler.v2.instance_manager import config
    from ray.dashboard.modules.job import job_supervisor

    sources = "".join((ROOT / module.__file__).read_text() for module in (config, job_supervisor))
    timeouts = dict(re.findall(r"(RAY_\w+_S)=(\d+)", " ".join(CONFIG["setup_commands"])))
    assert sorted(timeouts.values()) == ["30", "60"] and all(f'"{name}"' in sources for name in timeouts)


def test_the_manuals_lifecycle_rule_is_valid_and_expires_no_object():
    manual = (ROOT / "docs/cluster.md").read_text()
    rules = json.loads(shlex.split(re.search(r"--lifecycle-configuration\s+\\\s+('.*?')", manual, re.DOTALL)[1])[0])
    validate("s3", "PutBucketLifecycleConfiguration", {"Bucket": "bucket", "LifecycleConfiguration": rules})
    assert [set(rule) for rule in rules["Rules"]] == [{"Status", "Filter", "AbortIncompleteMultipartUpload"}]
