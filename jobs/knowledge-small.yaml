# The stages of knowledge.yaml on a 135M model, for a CPU: every weight in the first stage, then an adapter.
name: knowledge-small
model: HuggingFaceTB/SmolLM2-135M-Instruct
lora: {r: 16, alpha: 32}
seed: 42

stages:
  cpt:
    kind: cpt
    data: ../data/knowledge/corpus
    validation: 0.01
    max_tokens: 1536
    lora: null
    freeze_embeddings: true
    train:
      max_length: 128
      batch_size: 2
      learning_rate: 2e-4
      lr_scheduler_type: cosine
      lr_scheduler_kwargs: {min_lr_rate: 0.1}
      adam_beta2: 0.95

  mcq:
    kind: mcq
    data: ../data/knowledge/mcq.jsonl
    validation: {path: ../data/knowledge/mcq-validation.jsonl, limit: 16}
    shuffle_options: true
    kd_alpha: 0.5
    train:
      max_steps: 8
      batch_size: 8
      learning_rate: 5e-4
      lr_scheduler_type: cosine
      lr_scheduler_kwargs: {min_lr_rate: 0.1}
      optim: adamw_8bit
      adam_beta2: 0.95

  traces:
    kind: sft
    data: ../data/knowledge/traces.jsonl
    validation: {path: ../data/knowledge/traces-validation.jsonl, limit: 6}
    overlong: drop
    train:
      max_steps: 6
      max_length: 4096
      batch_size: 4
      learning_rate: 1e-3
      lr_scheduler_type: cosine
      lr_scheduler_kwargs: {min_lr_rate: 0.1}
      optim: adamw_8bit
      adam_beta2: 0.95
