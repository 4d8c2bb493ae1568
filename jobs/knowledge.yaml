# Teaches a model a subject: its text, then questions on it with a teacher's probabilities, then worked answers.
# It needs a GPU; knowledge-small.yaml runs on a CPU. The files in ../data/knowledge are samples, far smaller than
# these settings are meant for: name your own in their place.
name: knowledge
model: {path: Qwen/Qwen3-1.7B, dtype: bfloat16} # trained bf16 weights are rounded stochastically
lora: null # every weight but the embeddings; or {r: 64, alpha: 128}
seed: 42
# resources: {gpu_memory_gb: 40} # leaves the rest of the card to others

stages:
  cpt:
    kind: cpt
    data: ../data/knowledge/corpus # a folder of Parquet files with a `text` column
    validation: 0.02
    max_tokens: 1000000000
    save_tokens: 50000000
    freeze_embeddings: true
    train:
      max_length: 2048
      batch_size: 32
      learning_rate: 2e-5
      warmup_ratio: 0.02
      lr_scheduler_type: cosine
      lr_scheduler_kwargs: {min_lr_rate: 0.1}
      optim: adamw_8bit
      adam_beta1: 0.9
      adam_beta2: 0.95
      save_total_limit: 3
      # torch_compile: true
      # use_liger_kernel: true

  mcq:
    kind: mcq
    data: ../data/knowledge/mcq.jsonl # rows of `question`, `options`, `answer` and perhaps `teacher_probs`
    validation: ../data/knowledge/mcq-validation.jsonl
    template: "{question}\n{options}\nReply with the number of the right option.\nAnswer:"
    shuffle_options: true # each epoch; not where an option cites another, as "none of the above" does
    kd_alpha: 0.5
    # teacher: Qwen/Qwen3-8B # in place of the rows' teacher_probs
    freeze_embeddings: true
    train:
      num_train_epochs: 2
      batch_size: 32
      learning_rate: 1e-5
      warmup_ratio: 0.05
      lr_scheduler_type: cosine
      lr_scheduler_kwargs: {min_lr_rate: 0.1}
      optim: adamw_8bit
      adam_beta1: 0.9
      adam_beta2: 0.95
      save_total_limit: 3

  traces:
    kind: sft
    data: ../data/knowledge/traces.jsonl # rows of `question`, `options` and `completion`
    validation: ../data/knowledge/traces-validation.jsonl
    template: "{question}\n{options}\nReply with the number of the right option.\nAnswer:"
    template_options: {enable_thinking: true}
    overlong: drop
    freeze_embeddings: true
    train:
      num_train_epochs: 2
      max_length: 4096
      batch_size: 16
      micro_tokens: 16384
      learning_rate: 1e-5
      warmup_ratio: 0.05
      lr_scheduler_type: cosine
      lr_scheduler_kwargs: {min_lr_rate: 0.1}
      optim: adamw_8bit
      adam_beta1: 0.9
      adam_beta2: 0.95
      save_total_limit: 3
