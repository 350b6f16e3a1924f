"""Loading, quantisation, LoRA, saving and memory."""
