# The hard task, where the battery is too small to drive straight to the target. The best scripted driver shows bursts
# of thrust between braked coasting, and GRPO then works on the states that the model gets itself into.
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
        # In words: with the usual prompt's numbers, 60 steps don't teach a 135M model when to thrust.
        system_prompt: Drive a rover to its target on a small battery. Answer with one action.
        user_prompt: |-
          Terrain: {terrain}
          Rover: {motion}
          Target: {side}
          Suggested "steering": {steering:.1f}
      episodes: 60
      driver: best
    train: {learning_rate: 1e-3, max_steps: 44, batch_size: 16}
    eval: &held_out {env: *hard, driver: best, episodes: 16, patience: 12}

  drive:
    kind: grpo
    env: *hard
    data: {driver: best, stray: 0.1}
    own_states: {share: 0.5, episodes: 4, refresh_steps: 8, max_steps: 30, patience: 8}
    rewards:
      format: {use: action_format, weight: 0.02}
      outcome: {use: env_return, measure: score}
      # The score ignores time, so by itself it would reward coasting for ever and leaving the work to the expert.
      pace: {use: env_return, weight: 0.01}
    train:
      learning_rate: 1e-4
      warmup_steps: 2
      max_steps: 16
      batch_size: 48
      num_generations: 8
      max_completion_length: 48
      scale_rewards: batch
      micro_tokens: 16000
    eval: *held_out
