"""Run the user's fp32 model, and learn from its values what 16 bits will do to them."""
