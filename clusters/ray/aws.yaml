# A small on-demand head, and spot GPU workers that exist only while a job needs them. Fill in each YOUR-….
#   ray up clusters/ray/aws.yaml && ray dashboard clusters/ray/aws.yaml
cluster_name: raytune-ft
max_workers: 4
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-west-2
  availability_zone: us-west-2a,us-west-2b,us-west-2c # more zones, more spot capacity
  cache_stopped_nodes: false
auth: {ssh_user: ubuntu}

docker:
  image: YOUR-REGISTRY/raytune-ft:latest # built from ../Dockerfile
  container_name: raytune-ft
  run_options: ["--ulimit nofile=65536:65536"]

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0} # it drives the job and checks the data, but trains nothing
    max_workers: 0
    node_config:
      InstanceType: m6i.xlarge
      ImageId: YOUR-AMI # Ubuntu with Docker, NVIDIA's driver and its container toolkit, such as a Deep Learning Base AMI
      BlockDeviceMappings: [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 200, VolumeType: gp3}}]
  gpu:
    resources: {CPU: 8, GPU: 1}
    min_workers: 0
    max_workers: 4
    node_config:
      InstanceType: g6e.2xlarge # one L40S
      ImageId: YOUR-AMI
      InstanceMarketOptions: {MarketType: spot}
      IamInstanceProfile: {Name: YOUR-INSTANCE-PROFILE} # may read and write the bucket; Ray gives only the head a role
      BlockDeviceMappings: [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 300, VolumeType: gp3}}]

# The image has everything. Left out, these would be Ray's defaults, which install packages.
setup_commands: []
head_setup_commands: []
worker_setup_commands: []

head_start_ray_commands:
  - ray stop
  - ray start --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml --dashboard-host=127.0.0.1
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379
