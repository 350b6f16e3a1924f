# The model is gated: accept its terms on the hub, and run `hf auth login`.
model:
  name: meta-llama/Llama-3.1-8B-Instruct
  head: lora
  quantization: 4bit
data:
  train: HuggingFaceH4/ultrafeedback_binarized@train_prefs
  test: HuggingFaceH4/ultrafeedback_binarized@test_prefs
loss:
  centering: 0.01
train:
  epochs: 1
  batch_size: 64
  learning_rate: 1.0e-4
