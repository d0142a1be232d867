# Teaches a small model to prefer short answers, from 16 model-written pairs. A CPU is enough.
name: dpo
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: preferences.jsonl
dpo:
  beta: 0.1
lora:
  rank: 16
train:
  epochs: 3
  batch_size: 4
optimizer:
  learning_rate: 1e-4
output_dir: out
