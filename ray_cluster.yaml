# A Ray cluster on AWS: a CPU head, and GPU workers on spot that come and go with the work.
# Edit the two lines marked EDIT. docs/cluster.md has the steps.

cluster_name: pacfno
max_workers: 4
upscaling_speed: 4.0
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-east-1  # EDIT: the bucket's region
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
  gpu:
    min_workers: 0
    max_workers: 4
    resources: {}
    node_config:
      InstanceType: g6.12xlarge  # 4 L4 GPUs, 48 vCPUs
      ImageId: *image
      IamInstanceProfile: {Name: pacfno-worker}
      MetadataOptions: {HttpTokens: required}
      InstanceMarketOptions: {MarketType: spot}
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 300, VolumeType: gp3}}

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

setup_commands:
  - echo 'export PACFNO_STORAGE=s3://YOUR-BUCKET/pacfno' > ~/pacfno.env  # EDIT: the bucket
  - echo 'export RAY_AUTH_MODE=token PATH=~/venv/bin:$PATH' >> ~/pacfno.env
  - grep -q pacfno.env ~/.bashrc || echo '. ~/pacfno.env' >> ~/.bashrc
  - >-
    test -x ~/venv/bin/pip ||
    { sudo apt-get -o DPkg::Lock::Timeout=600 update &&
    sudo apt-get -o DPkg::Lock::Timeout=600 install -y python3-venv python3-dev &&
    python3 -m venv ~/venv; }
  # pyproject.toml pins Ray. With torch pinned here, a node that joins days later matches the rest.
  - cd ~/pacfno && ~/venv/bin/pip install -q -e '.[corruptions,detection,export,meshes,sr]' torch==2.14.1 torchvision==0.29.1
  - ~/venv/bin/pip install -q --force-reinstall --no-deps opencv-python-headless

head_setup_commands: []
worker_setup_commands: []

# Ray starts in the project, because jobs start where Ray did.
head_start_ray_commands:
  - ray stop
  - >-
    cd ~/pacfno && ulimit -n $(ulimit -Hn) &&
    ray start --head --port=6379 --dashboard-host=127.0.0.1 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml

worker_start_ray_commands:
  - ray stop
  - cd ~/pacfno && ulimit -n $(ulimit -Hn) && ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
