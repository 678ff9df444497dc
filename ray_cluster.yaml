# A Ray cluster on AWS: a CPU head, and GPU workers on spot that come and go with the work.
# Edit the three lines marked EDIT. docs/cluster.md has the steps.

cluster_name: pacfno
max_workers: 4  # nodes, of all types together
upscaling_speed: 4.0
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-east-1  # EDIT: the bucket's region
  availability_zone: us-east-1a  # EDIT: one zone of it, since traffic between zones is billed
  cache_stopped_nodes: false  # terminate nodes; a stopped one still costs its disk

auth:
  ssh_user: ubuntu

head_node_type: head

available_node_types:
  head:
    resources: {}
    node_config:
      InstanceType: m6i.2xlarge
      # EC2 resolves this to the region's current Deep Learning Base image, which has NVIDIA's driver.
      ImageId: &image resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
      IamInstanceProfile: {Name: pacfno-head}  # from ray_cluster_iam.yaml
      MetadataOptions: {HttpTokens: required}
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 400, VolumeType: gp3}}  # room to download ImageNet and shard it
  # The GPU types are tried in this order, the next when EC2 refuses one. Give them equally many GPUs.
  gpu:
    min_workers: 0
    max_workers: 4
    resources: {}
    node_config:
      <<: &worker
        ImageId: *image
        IamInstanceProfile: {Name: pacfno-worker}
        MetadataOptions: {HttpTokens: required}
        BlockDeviceMappings:
          - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 300, VolumeType: gp3}}
      InstanceType: g6.12xlarge  # 4 L4 GPUs, 48 vCPUs
      InstanceMarketOptions: {MarketType: spot}
  gpu_fallback:
    min_workers: 0
    max_workers: 4
    resources: {}
    node_config:
      <<: *worker
      InstanceType: g5.12xlarge  # 4 A10G GPUs, 48 vCPUs
      InstanceMarketOptions: {MarketType: spot}
  gpu_on_demand:
    min_workers: 0
    max_workers: 0  # raise this to pay the full price when there is no spot capacity
    resources: {}
    node_config:
      <<: *worker
      InstanceType: g6.12xlarge

# The code alone. `ray up` reads every byte under a mount, and a checkout also holds .venv, and often data.
file_mounts:
  ~/pacfno/pacfno: pacfno
  ~/pacfno/data_shards: data_shards
  ~/pacfno/cluster: cluster
  ~/pacfno/tune: tune
  ~/pacfno/pyproject.toml: pyproject.toml
  ~/pacfno/README.md: README.md
  ~/.ray/auth_token: ~/.ray/auth_token  # from `ray get-auth-token --generate`

rsync_exclude: [__pycache__]

# The head's package versions, so that a node which joins days later installs the very same.
cluster_synced_files: [~/pacfno-requirements.txt]

setup_commands:
  - echo 'export PACFNO_STORAGE=s3://YOUR-BUCKET/pacfno' > ~/pacfno.env  # EDIT: the bucket
  - echo 'export RAY_AUTH_MODE=token PATH=~/venv/bin:$PATH' >> ~/pacfno.env
  # `ray job stop` would kill a job after 3 s, before it has saved.
  - echo 'export RAY_JOB_STOP_WAIT_TIME_S=30' >> ~/pacfno.env
  # When EC2 grants only some of the nodes asked for, Ray would ask for the rest after ten minutes.
  - echo 'export RAY_AUTOSCALER_RECONCILE_REQUEST_STATUS_TIMEOUT_S=60' >> ~/pacfno.env
  - grep -q pacfno.env ~/.bashrc || echo '. ~/pacfno.env' >> ~/.bashrc
  # Ubuntu updates itself at boot, and apt has no option to wait for the lock on its lists.
  # The image's Python is too old, and Ray wants the same patch release on every node.
  - >-
    test -x ~/venv/bin/pip ||
    { for attempt in $(seq 120); do sudo apt-get update &&
    sudo DEBIAN_FRONTEND=noninteractive apt-get install -y pipx && break; sleep 5; done;
    pipx run uv venv --seed --managed-python --python 3.14.8 ~/venv; }

head_setup_commands:
  - >-
    cd ~/pacfno && ~/venv/bin/pip install -q -e '.[corruptions,detection,export,meshes,sr]'
    ray==2.61.0 torch==2.16.0 torchvision==0.29.2
  # That OpenCV needs a screen's libraries. The corruptions extra brings another, which does not.
  - ~/venv/bin/pip freeze --all --exclude-editable --exclude opencv-python > ~/pacfno-requirements.txt

worker_setup_commands:
  - ~/venv/bin/pip install -q --no-deps -r ~/pacfno-requirements.txt -e ~/pacfno

# Ray starts in the project, because jobs start where Ray did.
head_start_ray_commands:
  - ray stop
  - >-
    cd ~/pacfno && ulimit -n $(ulimit -Hn) &&
    ray start --head --port=6379 --dashboard-host=127.0.0.1 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
  - >-
    nohup setsid --fork flock --nonblock ~/fallback.log
    python -m cluster.distributed.ray.fallback /tmp/ray/session_latest/logs/monitor.log
    < /dev/null >> ~/fallback.log 2>&1

worker_start_ray_commands:
  - ray stop
  - cd ~/pacfno && ulimit -n $(ulimit -Hn) && ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
  - >-
    nohup setsid --fork flock --nonblock ~/spot.log
    python -m cluster.distributed.spot $RAY_HEAD_IP:6379 < /dev/null >> ~/spot.log 2>&1
