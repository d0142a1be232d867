# Fine-tunes all of Llama-3.1-8B on chats, sharded over 8 GPUs. The model is gated: set HF_TOKEN.
name: llama-8b
model: meta-llama/Llama-3.1-8B-Instruct
data:
  train: {path: HuggingFaceH4/ultrachat_200k, split: train_sft}
  eval: {path: HuggingFaceH4/ultrachat_200k, split: test_sft, max_rows: 1000}
  columns: {messages: messages}
  max_length: 8192
  overflow: drop
train:
  batch_tokens: 131072
optimizer:
  learning_rate: 1e-5
eval:
  every_steps: 200
resources:
  gpus: 8
output_dir: out
