# The stages of swarm.yaml on a 135M model, for a CPU.
name: swarm-small
model: HuggingFaceTB/SmolLM2-135M-Instruct
lora: {r: 16, alpha: 32}
seed: 42

stages:
  sft:
    kind: sft
    data: ../data/swarm/sft.jsonl
    validation: {path: ../data/swarm/sft-validation.jsonl, limit: 4}
    train: {max_steps: 28, batch_size: 2, learning_rate: 2e-3, warmup_steps: 1, adam_beta2: 0.95}

  grpo:
    kind: grpo
    data: ../data/swarm/prompts.jsonl
    validation: ../data/swarm/prompts-validation.jsonl
    rewards:
      code: {use: code_quality}
      fit: {use: incident_fit}
    train:
      max_steps: 4
      batch_size: 8 # completions, so one prompt
      num_generations: 8
      max_completion_length: 160
      temperature: 0.7
      learning_rate: 3e-4
      max_grad_norm: 0.5
      eval_strategy: "no" # before and after only, since each time samples whole answers

  dpo:
    kind: dpo
    data: ../data/swarm/pairs.jsonl
    validation: {path: ../data/swarm/pairs-validation.jsonl, limit: 4}
    train: {max_steps: 4, batch_size: 2, learning_rate: 1e-4, beta: 0.1, eval_strategy: "no"}

  export: {kind: export, gguf: q8_0, verify_prompts: 2}
