"""Pretrain a GPT: `torchrun ... -m megatron.hotpath.gpt <Megatron flags>`."""

from megatron.hotpath.gpt import main

if __name__ == "__main__":
    main()
