"""The real `ray up` on ray_cluster.yaml, with moto for AWS and a private sshd for its instances.

An instance is a loopback address with a home folder and a PID namespace of its own, made at its first login.
"""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import boto3
import pytest
import yaml

from cluster.runs.folder import RunFolder
from cluster.runs.models import open_model
from tests.making import put
from tests.processes import BIN, LOOPBACK_RAY, ROOT, Command, answers, run, wait_until

LOGIN = """#!/bin/bash
. {base}/instance.env
export NODE_IP=$(echo $SSH_CONNECTION | cut -d' ' -f3)
export HOME={base}/nodes/$NODE_IP
(
  flock 9
  if [ ! -d $HOME ]; then
    mkdir -p {base}/nodes && cp -r {base}/image $HOME
    unshare --pid --fork --mount-proc bash -c 'while :; do sleep 5; done' </dev/null >/dev/null 2>&1 9>&- &
    until read -d ' ' init </proc/$!/task/$!/children; do sleep 0.1; done
    echo $init >$HOME/.init; sleep 0.5
  fi
) 9>{base}/lock
exec nsenter --target $(cat $HOME/.init) --pid --mount --wdns=$HOME bash -c "$SSH_ORIGINAL_COMMAND"
"""
# The image has the project's packages already. Its Ray is told the address that a real instance finds by itself.
IMAGE = {
    "pip": 'echo "$PWD $*" >> ~/pip.log',
    "ssh": r'exec /usr/bin/ssh "${@/#\~\/ray_bootstrap/$HOME/ray_bootstrap}"',  # ssh takes ~ for root's own home
    "python": f'exec {sys.executable} "$@"',
    "ray": '[ "$1" = start ] && set -- "$@" --node-ip-address=$NODE_IP --object-store-memory=300000000\n'
    f'exec {BIN}/ray "$@"',
}


def cluster_yaml():
    return yaml.safe_load((ROOT / "ray_cluster.yaml").read_text())


def test_the_yaml_leaves_none_of_rays_unsafe_defaults():
    from botocore.validate import validate_parameters
    from ray.autoscaler._private.util import validate_config

    config = cluster_yaml()
    validate_config(config | {"cluster_synced_files": []})  # a default that `ray up` fills in first
    launch = boto3.session.Session().client("ec2").meta.service_model.operation_model("RunInstances").input_shape
    for node in config["available_node_types"].values():  # Ray's own check passes typos here
        validate_parameters(node["node_config"] | {"MinCount": 1, "MaxCount": 1}, launch)
        assert {"ImageId", "IamInstanceProfile"} <= set(node["node_config"])
    assert config["provider"]["cache_stopped_nodes"] is False
    assert "--dashboard-host=127.0.0.1" in config["head_start_ray_commands"][-1]
    assert config["available_node_types"]["gpu"]["min_workers"] == 0


@pytest.mark.slow
@pytest.mark.skipif(
    os.geteuid() != 0 or not all(map(shutil.which, ("sshd", "rsync", "unshare", "ip"))),
    reason="needs root, sshd and rsync",
)
def test_ray_up_then_the_bare_job_command_trains_across_both_nodes():
    # `ray stop` kills every Ray process that it sees, and sshd needs port 22.
    isolated = ["unshare", "--net", "--pid", "--mount", "--fork", "--mount-proc", "--kill-child"]
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as base:
        script = 'ip link set lo up && mount -t tmpfs none /run && mkdir /run/sshd && "$@"; exit $?'
        output = run(
            *isolated, "bash", "-c", script, "-", sys.executable, "-m", "tests.cluster.test_ray_up", base, cwd=ROOT
        )
    assert "Training on 2 CPU workers" in output and "Model:  s3://bucket/pacfno/runs/" in output


def stand_in_for_aws(base):
    """An account as the manual leaves it, and the cluster file with the provider's details swapped."""
    boto3.client("s3").create_bucket(Bucket="bucket")
    boto3.client("cloudformation").create_stack(
        StackName="pacfno",
        TemplateBody=(ROOT / "ray_cluster_iam.yaml").read_text(),
        Parameters=[{"ParameterKey": "Bucket", "ParameterValue": "bucket"}],
        Capabilities=["CAPABILITY_NAMED_IAM"],
    )
    ec2 = boto3.client("ec2")
    network = ec2.create_vpc(CidrBlock="127.1.0.0/16")["Vpc"]["VpcId"]
    subnet = ec2.create_subnet(VpcId=network, CidrBlock="127.1.0.0/24")["Subnet"]["SubnetId"]
    run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", base / "key")
    ec2.import_key_pair(KeyName="key", PublicKeyMaterial=(base / "key.pub").read_bytes())
    config = cluster_yaml()
    config["setup_commands"] = [command.replace("YOUR-BUCKET", "bucket") for command in config["setup_commands"]]
    config["provider"]["use_internal_ips"] = True
    config["auth"] = {"ssh_user": "root", "ssh_private_key": str(base / "key")}
    image = ec2.describe_images()["Images"][0]["ImageId"]
    for node in config["available_node_types"].values():
        node["node_config"] |= {"InstanceType": "m5.large", "ImageId": image, "SubnetIds": [subnet], "KeyName": "key"}
        node["resources"] = {"CPU": 1}
    config["available_node_types"]["gpu"] |= {"min_workers": 1, "max_workers": 1}  # without GPUs, no job asks for one
    return put(base / "cluster.yaml", yaml.safe_dump(config))


def sshd_command(base, variables):
    for name, script in IMAGE.items():
        put(base / "image/venv/bin" / name, f"#!/bin/bash\n{script}\n").chmod(0o755)
    put(base / "image/.bashrc", "")
    put(base / "instance.env", "".join(f"export {name}='{value}'\n" for name, value in variables.items()))
    put(base / "login", LOGIN.format(base=base)).chmod(0o755)
    settings = f"HostKey {base}/key\nAuthorizedKeysFile {base}/key.pub\nForceCommand {base}/login\n"
    settings += "StrictModes no\nUsePAM no\nPasswordAuthentication no\n"
    return shutil.which("sshd"), "-D", "-e", "-f", put(base / "sshd_config", settings)


def scenario(base):
    loopback = ",".join(["localhost", "127.0.0.1", *(f"127.1.0.{n}" for n in range(256))])
    variables = {name: value for name, value in os.environ.items() if name.startswith(("AWS_", "HF_HUB_OFFLINE"))}
    variables |= LOOPBACK_RAY | {"no_proxy": loopback, "NO_PROXY": loopback}
    variables |= {"AWS_ENDPOINT_URL": "http://127.0.0.1:5000", "RAY_TMPDIR": str(base)}
    os.environ.update(variables, HOME=str(base), MOTO_IAM_LOAD_MANAGED_POLICIES="true")
    del os.environ["RAY_ADDRESS"], os.environ["PACFNO_STORAGE"]
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.alarm(540)  # `ray up` would retry a broken login for longer
    with subprocess.Popen([sys.executable, "-m", "moto.server", "-p", "5000"], stderr=subprocess.DEVNULL) as moto:
        try:
            wait_until(lambda: answers(5000), "moto")
            file = stand_in_for_aws(base)
            with Command(*sshd_command(base, variables)):
                as_the_manual_says(file, base)
        finally:
            moto.kill()
            for log in base.glob("ray/session_2*/logs/monitor.*"):
                print(log.read_text()[-3000:])


def as_the_manual_says(file, base):
    ray = BIN / "ray"
    run(ray, "get-auth-token", "--generate")
    run(ray, "up", "-y", "--no-config-cache", file, cwd=ROOT)
    wait_until(
        lambda: "/2.0 CPU" in run(ray, "exec", "--no-config-cache", file, "ray status; sleep 8"), "the worker", 240
    )
    submit = [ray, "job", "submit", "--", "python", "cluster/train.py"]
    address = {"RAY_API_SERVER_ADDRESS": "http://127.0.0.1:8265"}
    run(*submit, status=1, env=address | {"RAY_AUTH_TOKEN": "0" * 64})
    with Command(*submit, env=address) as job:
        assert job.finish() == 0
        folder = RunFolder(job.output.partition("Model:")[2].split()[0].rpartition("/")[0])
    nodes = list((base / "nodes").iterdir())
    assert len(nodes) == 2 and all(
        (node / ".cache/pacfno/shard-chunks").is_dir() for node in nodes
    )  # each has read shards
    assert not any((node / "pacfno/.venv").exists() for node in nodes)
    run(ray, "down", "-y", file)
    instances = [i for r in boto3.client("ec2").describe_instances()["Reservations"] for i in r["Instances"]]
    assert [i["State"]["Name"] for i in instances] == ["terminated"] * 2
    assert len(open_model(folder.location).classes) == 8


if __name__ == "__main__":
    scenario(Path(sys.argv[1]))
