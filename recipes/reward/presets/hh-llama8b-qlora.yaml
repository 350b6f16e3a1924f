# The model is gated: accept its terms on the hub, and run `hf auth login`.
model:
  name: meta-llama/Llama-3.1-8B-Instruct
  head: lora
  quantization: 4bit
data:
  train: Anthropic/hh-rlhf@train
  test: Anthropic/hh-rlhf@test
loss:
  centering: 0.01
train:
  epochs: 1
  batch_size: 64
  learning_rate: 1.0e-4
