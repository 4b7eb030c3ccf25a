"""Our pretrain_gpt.py, in which each rank stands for a node with a disk of its own."""

import os

from megatron.hotpath import gpt

os.chdir(f"node{os.environ['RANK']}")
gpt.main()
