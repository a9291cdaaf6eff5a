"""The operators of quantized TorchScript models: torch's `quantized::`, and ATen's own on quantized tensors."""
