# Reinforcement learning that visibly learns: a sloppy driver's demonstrations give the form of an answer and little
# else, and GRPO alone then teaches the model to steer. docs/reinforcement.md has the curves.
name: rover-rl
model: HuggingFaceTB/SmolLM2-135M-Instruct
lora: {r: 16, alpha: 32}
seed: 42

stages:
  warmup:
    kind: sft
    data: {env: rover, episodes: 60, driver: sloppy} # steers in a third of its steps, so the greedy model never does
    train: {learning_rate: 1e-3, max_steps: 28, batch_size: 8}
    eval: &held_out {env: rover, episodes: 5, patience: 12}

  drive:
    kind: grpo
    env: rover
    own_states: {share: 0.5, episodes: 4, refresh_steps: 10, max_steps: 24, patience: 6}
    rewards:
      format: {use: action_format, weight: 0.2}
      progress: {use: env_return, weight: 1.0, invalid: -3}
    train:
      learning_rate: 2e-4
      warmup_steps: 2
      max_steps: 30
      batch_size: 48 # completions, so six prompts
      num_generations: 8
      max_completion_length: 48
      scale_rewards: batch # scaled group by group, a hair's difference would count as much as a wrong turn
      micro_tokens: 16000 # a whole step at once, so that the system prompt runs once
      eval_steps: 10
    eval: *held_out
