# The stages of orpo.yaml on a pretrained 135M transformer that has no chat template, for a CPU.
name: orpo-small
model: HuggingFaceTB/SmolLM2-135M
lora: {r: 16, alpha: 32}
seed: 42

stages:
  orpo:
    kind: orpo
    data: ../data/orpo/pairs.jsonl
    validation: {path: ../data/orpo/pairs-validation.jsonl, limit: 12}
    lambda_or: 1.0
    train:
      max_steps: 12
      batch_size: 4
      learning_rate: 1e-3
      lr_scheduler_type: cosine
      warmup_steps: 1
      weight_decay: 0.01
      adam_beta2: 0.95

  export: {kind: export, verify_prompts: 2}
