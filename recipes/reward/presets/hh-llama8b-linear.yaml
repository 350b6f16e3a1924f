# The model is gated: accept its terms on the hub, and run `hf auth login`.
precision: fp16
model:
  name: meta-llama/Llama-3.1-8B-Instruct
  head: linear
  quantization: 8bit
data:
  train: Anthropic/hh-rlhf@train
  test: Anthropic/hh-rlhf@test
