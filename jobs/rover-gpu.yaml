# GRPO against the rover simulator, sized for a 6 GB GPU; rover.yaml runs on a CPU. The model is gated: accept its
# terms on the hub and set HF_TOKEN. For an environment of your own, write `env: path/to/file.py:MyEnv`.
name: rover-gpu
model: {path: meta-llama/Llama-3.2-1B-Instruct, quantize: nf4}
lora: {r: 16, alpha: 32}
seed: 42
resources: {gpu_memory_gb: 6}

stages:
  drive:
    kind: grpo
    env: rover
    data: {episodes: 450, per_episode: 1} # 150 seeds of each of the three tasks; one state from anywhere along each
    rewards:
      format: {use: action_format, weight: 0.2}
      progress: {use: env_return, weight: 1.0}
    train:
      num_train_epochs: 2
      batch_size: 8 # completions, so one prompt
      num_generations: 8
      max_completion_length: 256
      learning_rate: 1e-6
      lr_scheduler_type: cosine
      warmup_steps: 10
      beta: 0.04
      micro_tokens: 2400
      save_steps: 50
      save_total_limit: 3
      report_to: wandb # needs the wandb extra and WANDB_API_KEY; `none` keeps the log local
    eval: {env: rover, episodes: 10, max_answer_tokens: 256}

  export: {kind: export, gguf: q4_k_m}
