"""What fp8 and fp16 casts lose, or would lose."""
