# Teaches a small model to answer like a pirate, from 40 model-written chats. A CPU is enough.
name: demo
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: chats.jsonl
lora:
  rank: 16
train:
  epochs: 3
  batch_size: 4
optimizer:
  learning_rate: 1e-3
output_dir: out
