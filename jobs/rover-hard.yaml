# The hard task, where the battery is too small to drive straight to the target. Demonstrations show bursts of thrust
# between braked coasting, and GRPO then works on the states that the model gets itself into.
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
      driver: pulse # `best` goes by more than this prompt shows, and that noise drowns the one decision that counts
    train: {learning_rate: 1.5e-3, max_steps: 44, batch_size: 16}
    eval: &held_out {env: *hard, driver: best, episodes: 16, patience: 12}

  drive:
    kind: grpo
    env: *hard
    data: {driver: pulse, stray: 0.1}
    own_states: {share: 0.5, episodes: 4, refresh_steps: 12, max_steps: 30, patience: 8}
    rewards:
      format: {use: action_format, weight: 0.02}
      outcome: {use: env_return, measure: score}
      # The score ignores time, so by itself it would reward coasting for ever and leaving the work to the expert.
      pace: {use: env_return, weight: 0.01}
    train:
      learning_rate: 1e-4
      warmup_steps: 2
      max_steps: 12
      batch_size: 48
      num_generations: 8
      max_completion_length: 48
      temperature: 1.3 # after this warm-up, the answers at 1 hardly differ
      scale_rewards: batch
      micro_tokens: 16000
    eval: *held_out
