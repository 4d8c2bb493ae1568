# Teaches an 8B model to fix GPU memory incidents. One adapter passes through the three training stages.
# It needs a GPU; swarm-small.yaml runs on a CPU. The files in ../data/swarm are samples: name your own in their place.
name: swarm
model: unsloth/llama-3.1-8b-instruct-bnb-4bit # already NF4
lora:
  r: 32
  alpha: 64
  dropout: 0.05
  targets: [q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj, down_proj]
seed: 42

stages:
  sft:
    kind: sft
    data: ../data/swarm/sft.jsonl # rows of `messages`, or of `text`
    validation: ../data/swarm/sft-validation.jsonl
    train:
      num_train_epochs: 3
      batch_size: 16
      learning_rate: 2e-4
      warmup_ratio: 0.1
      lr_scheduler_type: cosine
      optim: adamw_8bit
      max_length: 2048
      activation_checkpointing: true # bf16 is chosen wherever the GPU has it

  grpo:
    kind: grpo
    data: ../data/swarm/prompts.jsonl # rows of `prompt`
    validation: ../data/swarm/prompts-validation.jsonl
    rewards:
      code: {use: code_quality} # alone, it gives full marks to one program that uses every technique
      fit: {use: incident_fit} # goes by words in the prompt: with your own incidents, set its `symptoms`
    train:
      num_train_epochs: 1
      batch_size: 8 # completions, so one prompt
      num_generations: 8
      max_completion_length: 768
      max_prompt_length: 1280 # 2048 with the completion
      learning_rate: 5e-6
      warmup_ratio: 0.05
      lr_scheduler_type: cosine
      optim: adamw_8bit
      max_grad_norm: 0.5
      activation_checkpointing: true
      save_steps: 200
      save_total_limit: 5

  dpo:
    kind: dpo
    data: ../data/swarm/pairs.jsonl # rows of `prompt`, `chosen` and `rejected`
    validation: ../data/swarm/pairs-validation.jsonl
    train:
      num_train_epochs: 3
      batch_size: 8
      learning_rate: 5e-7
      beta: 0.1
      warmup_ratio: 0.1
      lr_scheduler_type: cosine
      optim: adamw_8bit
      max_length: 2048
      max_prompt_length: 512
      activation_checkpointing: true

  export: {kind: export, gguf: q4_k_m}
