# SmolLM2's 360M model teaches its 135M one, on a CPU. Only the rows' prompts are read: the student writes the answers.
name: distill-small
model: HuggingFaceTB/SmolLM2-135M-Instruct
lora: {r: 16, alpha: 32}
seed: 42

stages:
  distill:
    kind: distill
    teacher: HuggingFaceTB/SmolLM2-360M-Instruct
    data: ../data/instructions.jsonl
    validation: 0.04
    train:
      max_steps: 20
      batch_size: 4
      max_completion_length: 32
      learning_rate: 3e-4
      warmup_steps: 1
