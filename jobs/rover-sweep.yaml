# Searches the learning rate and the reward weights of the rover's GRPO stage, on two CPU cores.
name: rover-sweep
model: HuggingFaceTB/SmolLM2-135M-Instruct
lora: {r: 16, alpha: 32}
seed: 42

stages:
  warmup:
    kind: sft
    data: {env: rover, episodes: 60, driver: sloppy} # it seldom steers, which leaves GRPO something to learn
    train: {learning_rate: 1e-3, max_steps: 16, batch_size: 8, micro_tokens: 1500}

  drive:
    kind: grpo
    env: rover
    rewards:
      format: {use: action_format, weight: 0.2}
      progress: {use: env_return, weight: 1.0}
    train:
      learning_rate: 5e-5
      max_steps: 16 # trials are compared after step 8
      batch_size: 16 # completions, so two prompts
      num_generations: 8
      max_completion_length: 48
      beta: 0.04
      micro_tokens: 5000
    validation: {episodes: 8, per_episode: 4} # held-out states: cheap enough for early stopping
    eval: {env: {use: rover, tasks: [easy]}, episodes: 4, patience: 8}

  ship: {kind: export, gguf: q8_0, verify_prompts: 4}

sweep:
  stage: drive
  metric: eval.score
  rung_metric: eval.rewards.progress
  trials: 8
  confirm_episodes: 6
  space:
    stages.drive.train.learning_rate: {loguniform: [2e-5, 1e-3]}
    stages.drive.rewards.format.weight: {uniform: [0, 1]} # only the weights' ratio matters, so one stays at 1
