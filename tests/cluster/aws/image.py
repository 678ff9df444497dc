"""The machine image: a home folder in which `apt-get`, `uv venv` and `pip` work without a network."""

import shutil
import sys
import sysconfig
import venv
from pathlib import Path

from tests.making import put

SYSTEM = {
    "sudo": 'exec env "$@"',
    # As at boot, when Ubuntu updates itself.
    "apt-get": """echo "$*" >> ~/apt.log
[ $(wc -l < ~/apt.log) -gt 1 ] || { echo 'E: Could not get lock /var/lib/apt/lists/lock'; exit 100; }""",
    "pipx": '[ "$1 $2 $3 $4" = "run uv venv --seed" ] && grep -q pipx ~/apt.log && mv ~/unborn-venv "${!#}"',
}
VENV = {
    # The packages are the tests' own. Installing is only noted.
    "pip": f'echo "$*" >> ~/pip.log; [ "$1" != freeze ] || exec {sys.executable} -m pip "$@"',
    # Ray is told the address that a real instance finds by itself.
    "ray": """[ "$1" = start ] && set -- "$@" --node-ip-address=$NODE_IP --object-store-memory=300000000
exec ~/venv/bin/python -c 'from ray.scripts.scripts import main; main()' "$@" """,
    "pacfno": """exec ~/venv/bin/python -c 'from pacfno.cli import main; main()' "$@" """,
}
# The instance types claim up to 48 cores, and Ray would start an idle process for each.
SMALL_MACHINE = {"RAY_enable_worker_prestart": "0", "RAY_prestart_worker_first_driver": "0"}
# Only the spot watcher may ask for metadata, and AWS_EC2_METADATA_SERVICE_ENDPOINT sends it to the stand-in.
ALLOW_WATCHER = (
    "import os, sys; 'cluster.distributed.spot' in sys.orig_argv and os.environ.pop('AWS_EC2_METADATA_DISABLED', 0)"
)


def write_image(folder, home, variables):
    """Fill `folder`, which its instance sees as `home`."""
    assert variables["AWS_EC2_METADATA_SERVICE_ENDPOINT"].startswith("http://127.0.0.1:")
    environment = folder / "unborn-venv"
    venv.create(environment, symlinks=True)
    packages = next(environment.glob("lib/*/site-packages"))
    shutil.copy(Path(__file__).with_name("cuda.py"), packages / "stand_in_cuda.py")
    paths = [home / "pacfno", sysconfig.get_path("purelib"), "import stand_in_cuda", ALLOW_WATCHER]
    put(packages / "image.pth", "".join(f"{line}\n" for line in paths))
    for place, scripts in ((folder / "bin", SYSTEM), (environment / "bin", VENV)):
        for name, script in scripts.items():
            put(place / name, f"#!/bin/bash\n{script}\n").chmod(0o755)
    exports = "".join(f"export {name}='{value}'\n" for name, value in (variables | SMALL_MACHINE).items())
    put(folder / ".bashrc", exports + "export PATH=~/bin:/usr/bin:/bin\n")
