"""Pretrain a GPT on patched Megatron: `torchrun ... pretrain_gpt.py <Megatron flags>`."""

from megatron.hotpath.gpt import main

if __name__ == "__main__":
    main()
