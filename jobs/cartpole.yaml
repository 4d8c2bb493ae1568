# Teaches a 135M model Gymnasium's CartPole by GRPO alone, on a CPU. It needs the extra: pip install '.[gymnasium]'
name: cartpole
model: HuggingFaceTB/SmolLM2-135M-Instruct
lora: {r: 16, alpha: 32}
seed: 42

stages:
  balance:
    kind: grpo
    env: &cartpole
      use: gymnasium
      id: CartPole-v1
      adapter: cartpole.py:CartPole
      instructions: Push the cart to keep its pole upright. A negative tilt is to the left.
      actions: [left, right]
      max_steps: 40 # a step scores 1, so this is the highest score
    data: {episodes: 20}
    rewards:
      upright: env_return
    train:
      learning_rate: 3e-4
      max_steps: 20
      batch_size: 32 # completions, so four prompts
      num_generations: 8
      max_completion_length: 2
      eval_strategy: "no" # before and after only
    eval: {env: *cartpole, episodes: 4, max_answer_tokens: 2}
