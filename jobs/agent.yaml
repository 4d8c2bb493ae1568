# Teaches a small model to answer questions about a staff database with a tool, on a CPU. docs/agents.md walks through it.
name: agent
model: HuggingFaceTB/SmolLM2-135M-Instruct
lora: {r: 16, alpha: 32}
seed: 42

stages:
  warmup: # shows how to call the tool, in conversations that mostly stop one call too soon
    kind: sft
    data: ../data/agent/warmup.jsonl
    tools: &tools [{use: agent.py:lookup, reads: ../data/agent/staff.db}]
    train: {learning_rate: 1e-3, num_train_epochs: 1, batch_size: 4, train_sampling_strategy: sequential}

  agent: # is told only whether the final answer was right
    kind: grpo
    data: ../data/agent/questions.jsonl
    validation: ../data/agent/questions-validation.jsonl
    tools: *tools
    rewards:
      correct: exact_answer
    train:
      max_steps: 20
      batch_size: 16 # conversations, so two questions
      num_generations: 8
      temperature: 0.8
      max_tool_calling_iterations: 3
      max_completion_length: 200 # for the whole conversation, results included
      micro_tokens: 6000
      eval_strategy: "no"
