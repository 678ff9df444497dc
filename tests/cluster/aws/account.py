"""An AWS account on loopback: moto, whose instances really boot.

An instance is a loopback address with an sshd, a home folder and a PID namespace of its own.
All of this must run inside ISOLATED: `ray stop` kills every Ray process that it sees, and sshd needs port 22.
"""

import contextlib
import logging
import os
import shutil
import subprocess
from pathlib import Path
from unittest import mock

import boto3
from moto.ec2.exceptions import EC2ClientError
from moto.ec2.models.instance_types import INSTANCE_TYPES
from moto.ec2.models.instances import InstanceBackend
from moto.server import ThreadedMotoServer

from tests.cluster.aws.image import write_image
from tests.cluster.aws.metadata import metadata_service
from tests.making import put
from tests.processes import LOOPBACK_RAY, run

OWN_PROCESSES = ["unshare", "--pid", "--mount", "--fork", "--mount-proc", "--kill-child"]
PREPARE = 'ip link set lo up && mount -t tmpfs none /run && mkdir -p /run/sshd /tmp/ray && "$@"; exit $?'
ISOLATED = [*OWN_PROCESSES, "--net", "bash", "-c", PREPARE, "-"]
BOOT = 'mount --bind "$1" "$2" && mount --bind "$1/ray" /tmp/ray && "${@:3}"; exit $?'
KEY = "ray-autoscaler_us-east-1"  # the key pair that `ray up` looks for


class Account:
    def __init__(self, base, metadata):
        self.base, self.home, self.metadata = base, base / "home", metadata
        self.disks = {}  # the home folder of each instance, and its type
        self.sold_out, self.refused = set(), []  # instance types
        loopback = ",".join(["localhost", "127.0.0.1", *(f"127.1.0.{n}" for n in range(32))])
        self.variables = {name: value for name, value in os.environ.items() if name.startswith(("AWS_", "HF_"))}
        self.variables |= LOOPBACK_RAY | {"no_proxy": loopback, "NO_PROXY": loopback}
        self.variables |= {"AWS_ENDPOINT_URL": "http://127.0.0.1:5000", "AWS_EC2_METADATA_DISABLED": "true"}
        self.variables |= {"AWS_EC2_METADATA_SERVICE_ENDPOINT": metadata.url}

    def make_network(self):
        """Subnets of loopback addresses, in two zones, in place of the default ones."""
        ec2 = boto3.client("ec2")
        for subnet in ec2.describe_subnets()["Subnets"]:
            ec2.delete_subnet(SubnetId=subnet["SubnetId"])
        network = ec2.create_vpc(CidrBlock="127.1.0.0/16")["Vpc"]["VpcId"]
        for zone, block in (("us-east-1a", "127.1.0.0/28"), ("us-east-1b", "127.1.0.16/28")):
            ec2.create_subnet(VpcId=network, CidrBlock=block, AvailabilityZone=zone)

    def make_login(self):
        """The user `ubuntu`, with one path to its home on every machine."""
        users = "".join(f"{name}:*:0:0::{self.home}:/bin/bash\n" for name in ("root", "ubuntu"))
        put(self.base / "etc/passwd", users + "sshd:*:99:99::/run/sshd:/bin/false\n")
        # A mount of the file alone would vanish whenever the machine replaces its own.
        run("mount", "-t", "overlay", "overlay", "-o", f"lowerdir={self.base}/etc:/etc", "/etc")
        key = self.base / "key"
        run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key)
        put(self.home / f".ssh/{KEY}.pem", key.read_text()).chmod(0o600)
        boto3.client("ec2").import_key_pair(KeyName=KEY, PublicKeyMaterial=Path(f"{key}.pub").read_bytes())
        settings = "StrictModes no\nUsePAM no\nPasswordAuthentication no\nLogLevel ERROR\n"
        put(self.base / "sshd_config", f"HostKey {key}\nAuthorizedKeysFile {key}.pub\n{settings}")

    def launch(self, run_instances, *args, **kwargs):
        if (kind := kwargs["instance_type"]) in self.sold_out:
            self.refused.append(kind)
            raise EC2ClientError("InsufficientInstanceCapacity", f"There is no Spot capacity available for {kind}.")
        reservation = run_instances(*args, **kwargs)
        for instance in reservation.instances:
            self.boot(instance.private_ip, kind)
        return reservation

    def boot(self, address, kind):
        disk = self.base / "instances" / address
        gpus = sum(gpu["Count"] for gpu in INSTANCE_TYPES[kind].get("GpuInfo", {}).get("Gpus", []))
        write_image(disk, self.home, self.variables | {"NODE_IP": address, "STAND_IN_GPUS": gpus})
        (disk / "ray").mkdir()
        self.disks[disk] = kind
        sshd = [shutil.which("sshd"), "-D", "-e", "-f", self.base / "sshd_config", "-o", f"ListenAddress={address}"]
        subprocess.Popen([*OWN_PROCESSES, "bash", "-c", BOOT, "-", disk, self.home, *sshd])  # ends with ISOLATED

    def instances(self):
        reservations = boto3.client("ec2").describe_instances()["Reservations"]
        return [instance for reservation in reservations for instance in reservation["Instances"]]


@contextlib.contextmanager
def aws_account(base):
    """Also points this process, as the user's own machine, at the account."""
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    run_instances = InstanceBackend.run_instances
    with metadata_service() as metadata:
        account = Account(base, metadata)
        os.environ.update(account.variables, HOME=str(account.home), TMPDIR=str(base))  # `ray down` caches there
        ThreadedMotoServer("127.0.0.1", 5000, verbose=False).start()
        account.make_network()
        account.make_login()
        with mock.patch.object(
            InstanceBackend, "run_instances", lambda *a, **k: account.launch(run_instances, *a, **k)
        ):
            yield account
