"""The least that a Ray Train script can do: start two workers, each of which touches the file that it is given."""

import sys
import tempfile
from pathlib import Path

from ray.train import RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer

from cluster.distributed.ray.connection import connect

if __name__ == "__main__":
    with connect(), tempfile.TemporaryDirectory() as folder:
        file = Path(sys.argv[1])
        where = RunConfig(storage_path=folder)
        TorchTrainer(lambda: file.touch(), scaling_config=ScalingConfig(num_workers=2), run_config=where).fit()
