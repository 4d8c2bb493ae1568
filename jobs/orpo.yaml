# Preference tuning without a reference model, straight from a pretrained Mamba-2 and attention hybrid.
# It needs a GPU; orpo-small.yaml runs on a CPU. The files in ../data/orpo are samples, far too few for 3,000 steps:
# name your own in their place.
name: orpo
model: ibm-granite/granite-4.0-h-1b-base
lora: {r: 32, alpha: 64} # on Mamba's in_proj, attention and the MLPs; null trains every weight
seed: 42

stages:
  orpo:
    kind: orpo
    data: ../data/orpo/pairs.jsonl # rows of `prompt`, `chosen` and `rejected`
    validation: ../data/orpo/pairs-validation.jsonl
    chat: false
    lambda_or: 1.0
    train:
      max_steps: 3000
      batch_size: 16
      max_length: 1024
      learning_rate: 5e-6
      lr_scheduler_type: cosine
      warmup_steps: 100
      weight_decay: 0.01
      adam_beta1: 0.9
      adam_beta2: 0.95
      save_steps: 500

  export: {kind: export}
