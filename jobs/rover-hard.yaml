# The hard task, where the battery is too small to drive straight to the target. Demonstrations show bursts of thrust
# between braked coasting, and GRPO then teaches when a burst pays.
name: rover-hard
model: HuggingFaceTB/SmolLM2-135M-Instruct
lora: {r: 16, alpha: 32}
seed: 42

stages:
  warmup:
    kind: sft
    data:
      env: &hard
        use: rover
        tasks: [hard]
        # In words: from the usual prompt's numbers, a 135M model is slow to learn when to thrust.
        system_prompt: Drive a rover to its target on a small battery. Answer with one action.
        user_prompt: |-
          Suggested "steering": {steering:.1f}
          Target: {side}
          Rover: {motion}
      episodes: 60
      driver: pulse # unlike `best`, it goes by nothing that this prompt leaves out
    train: {learning_rate: 1.5e-3, max_steps: 44, batch_size: 16}
    eval: &held_out {env: *hard, driver: best, episodes: 16, patience: 12}

  drive:
    kind: grpo
    env: *hard
    data: {driver: pulse, stray: 0.1}
    rewards:
      format: {use: action_format, weight: 0.2}
      progress: {use: env_return, invalid: -3}
    train:
      learning_rate: 3e-4
      warmup_steps: 2
      max_steps: 16
      batch_size: 48
      num_generations: 8
      max_completion_length: 48
      micro_tokens: 16000
    eval: *held_out
