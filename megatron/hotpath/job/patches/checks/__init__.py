"""Makes Megatron's NaN and Inf checks cost no file call and no wait of their own."""
