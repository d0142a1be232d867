# Trains a small Llama from random weights on plain text, sharded over 2 GPUs.
#
# Put a tiktoken file beside it, with the tokenizer_config.json that names its special tokens. A
# Llama 3 release has both. The model's vocabulary grows to the tokenizer's size.
name: from-scratch
model: ./model
init: random
tokenizer: ./tokenizer.model
data:
  train: {path: roneneldan/TinyStories, split: train, max_rows: 100000}
  packing: wrapped
  max_length: 2048
train:
  batch_size: 8
  max_steps: 1000
optimizer:
  learning_rate: 8e-4
  betas: [0.9, 0.95]
  weight_decay: 0.1
  schedule: linear
  warmup_steps: 200
resources:
  gpus: 2
sharding:
  reshard_after_forward: true
output_dir: out
