"""Routes to cuDNN and cuBLASLt: ops rewritten into the forms that XLA hands to them."""
