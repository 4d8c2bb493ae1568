# Teaches a 135M model Gymnasium's CartPole, on a CPU. It needs the extra: pip install '.[gymnasium]'
name: cartpole
model: HuggingFaceTB/SmolLM2-135M-Instruct
lora: {r: 16, alpha: 32}
seed: 42

stages:
  warmup: # these demonstrations are enough for the highest score; the next stage shows GRPO's settings
    kind: sft
    data:
      episodes: 4
      env: &cartpole
        use: gymnasium
        id: CartPole-v1
        adapter: cartpole.py:CartPole
        instructions: Keep the pole upright, by pushing its cart the way that it falls.
        actions: [left, right]
        max_steps: 40 # a step scores 1, so this is the highest score
    train: {learning_rate: 1e-3, max_steps: 6, batch_size: 8}
    eval: &held_out {env: *cartpole, episodes: 4, max_answer_tokens: 2}

  balance:
    kind: grpo
    env: *cartpole
    data: {episodes: 20}
    rewards:
      upright: env_return
    train:
      learning_rate: 3e-4
      max_steps: 12
      batch_size: 32 # completions, so four prompts
      num_generations: 8
      max_completion_length: 2
      eval_strategy: "no" # before and after only
    eval: *held_out
