# Fine-tunes all of Qwen3-30B-A3B on long chats, with one 16,384-token row on each of 16 GPUs.
name: qwen3-moe
model: Qwen/Qwen3-30B-A3B
data:
  train: {path: open-r1/Mixture-of-Thoughts, subset: all, split: train}
  packing: wrapped
  max_length: 16384
train:
  batch_size: 16
optimizer:
  learning_rate: 2e-5
  schedule: constant
  warmup_steps: 0
  max_grad_norm: 1.0
resources:
  gpus: 16
output_dir: out
