# An on-demand head that only drives, and spot workers that come and go with the work.
#   ray up cluster/aws.yaml
#   ray dashboard cluster/aws.yaml      # forwards port 8265, for `ray job submit`
# First make the instance profile `shardmill`, whose role may read and write your buckets. The head starts the workers,
# so its role, `shardmill-head`, also needs EC2's rights, and iam:PassRole for the workers' role.
cluster_name: shardmill
max_workers: 16
upscaling_speed: 4.0
idle_timeout_minutes: 2

provider:
  type: aws
  region: us-east-1
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

docker:
  image: rayproject/ray:2.61.0-py311-cpu
  container_name: ray

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}
    node_config:
      InstanceType: r6i.2xlarge # the merge loop and the layout run here
      IamInstanceProfile: {Name: shardmill-head}
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 150, VolumeType: gp3}}
  worker:
    min_workers: 0
    max_workers: 16
    resources: {}
    node_config:
      InstanceType: m6a.8xlarge
      IamInstanceProfile: {Name: shardmill} # Ray gives its default role to the head alone
      InstanceMarketOptions: {MarketType: spot}
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 150, VolumeType: gp3}}

head_start_ray_commands:
  - ray stop
  - ray start --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml --dashboard-host=127.0.0.1
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379
