# Four GPUs of a Ray cluster, such as one started from ray/aws.yaml or ray/gcp.yaml.
address: http://127.0.0.1:8265 # the head's Jobs server, forwarded by `ray dashboard` or `kubectl port-forward`
storage: s3://YOUR-BUCKET/runs # or gs://…, or a folder that every node has

resources:
  device: cuda
  workers: 4
  max_failures: 10 # each spot node that is taken away counts as one

pass_env: [] # the nodes reach the bucket by their own role; list HF_TOKEN here for a gated model
runtime_env:
  env_vars:
    PYTORCH_ALLOC_CONF: expandable_segments:True
