# The model is gated: accept its terms on the hub, and run `hf auth login`.
precision: fp16
model:
  name: meta-llama/Llama-3.1-8B-Instruct
  head: linear
  quantization: 8bit
data:
  train: HuggingFaceH4/ultrafeedback_binarized@train_prefs
  test: HuggingFaceH4/ultrafeedback_binarized@test_prefs
