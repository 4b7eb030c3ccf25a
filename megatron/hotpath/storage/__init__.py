"""`hotpath storage`: Megatron's loader under emulated compute, with proof that the reads were cold.

benchmark.py runs the epochs. Of the rest, only loader.py imports Megatron and only cluster.py
talks to other ranks.
"""
