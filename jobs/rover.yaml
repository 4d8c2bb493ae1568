# Start here: it teaches a small model to drive, on a CPU. Demonstrations come first, then reinforcement learning.
name: rover
model: HuggingFaceTB/SmolLM2-135M-Instruct
lora: {r: 16, alpha: 32}
seed: 42

stages:
  warmup:
    kind: sft
    data: {env: rover, episodes: 60}
    train: {learning_rate: 1e-3, max_steps: 24, batch_size: 8, micro_tokens: 1500}
    eval: {env: rover, episodes: 2}

  drive:
    kind: grpo
    env: rover
    rewards:
      format: {use: action_format, weight: 0.2}
      progress: {use: env_return, weight: 1.0}
    train:
      learning_rate: 5e-5
      max_steps: 6
      batch_size: 16 # completions, so two prompts
      num_generations: 8
      max_completion_length: 48
      temperature: 1.5 # after this warm-up, the answers at 1 are mostly the same, and teach nothing
      beta: 0.04
      micro_tokens: 5000
    eval: {env: rover, episodes: 2}

  ship: {kind: export, gguf: q8_0, verify_prompts: 4}
