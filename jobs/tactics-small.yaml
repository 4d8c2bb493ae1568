# The stages of tactics.yaml on a 135M model, for a CPU.
name: tactics-small
model: HuggingFaceTB/SmolLM2-135M-Instruct
lora: {r: 16, alpha: 32}
seed: 42

stages:
  sft:
    kind: sft
    data:
      - {path: ../data/tactics/algebra.jsonl, limit: 48}
      - {path: ../data/tactics/logic.jsonl, limit: 24, repeat: 2}
    validation: {path: ../data/tactics/validation.jsonl, limit: 16}
    chat: false
    overlong: cut # a long goal loses its start
    train:
      num_train_epochs: 1
      max_minutes: 8
      batch_size: 8
      max_length: 512
      group_by_length: true
      learning_rate: 1e-3
      warmup_steps: 1
      lr_scheduler_type: linear
      lr_scheduler_kwargs: {min_lr_rate: 0.05}

  export: {kind: export, verify_prompts: 2}
