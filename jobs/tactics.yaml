# Lean goal in, next tactic out, with the loss on the tactic alone. For a GPU or Apple's MPS; tactics-small.yaml runs
# on a CPU. The files in ../data/tactics are samples: name your own in their place.
name: tactics
model: Qwen/Qwen2.5-Coder-0.5B-Instruct # on a GPU the base is bf16; adapters are always fp32
lora: {r: 64, alpha: 128} # null trains every weight but the embeddings
seed: 42

stages:
  sft:
    kind: sft
    data: # rows of `prompt` and `completion`; `limit: N` takes a file's first N
      - {path: ../data/tactics/algebra.jsonl, repeat: 1}
      - {path: ../data/tactics/logic.jsonl, repeat: 2}
    validation: ../data/tactics/validation.jsonl
    chat: false
    freeze_embeddings: true
    overlong: cut # a long goal loses its start
    train:
      num_train_epochs: 2.5
      max_minutes: 240
      batch_size: 8
      max_length: 512
      group_by_length: true
      learning_rate: 5e-5
      warmup_steps: 100
      lr_scheduler_type: linear
      lr_scheduler_kwargs: {min_lr_rate: 0.05}
      eval_steps: 500

  export: {kind: export}
