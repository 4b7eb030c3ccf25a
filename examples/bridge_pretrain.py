"""Train a small GPT on Megatron Bridge, with mock data. docs/bridge.md says what hotpath adds.

torchrun --nproc-per-node 2 examples/bridge_pretrain.py --hotpath-audit-steps 5
"""

from megatron import hotpath

hotpath.install()  # the only line that a Bridge script needs

from megatron.bridge.models.gpt_provider import GPTModelProvider  # noqa: E402
from megatron.bridge.training import config as configs  # noqa: E402
from megatron.bridge.training.gpt_step import forward_step  # noqa: E402
from megatron.bridge.training.pretrain import pretrain  # noqa: E402

SEQ_LENGTH = 64


def small_gpt() -> configs.ConfigContainer:
    model = GPTModelProvider(
        num_layers=2,
        hidden_size=64,
        num_attention_heads=4,
        seq_length=SEQ_LENGTH,
        vocab_size=256,
        gradient_accumulation_fusion=False,  # it needs Apex
    )
    no_resets = dict.fromkeys(
        ("reset_position_ids", "reset_attention_mask", "eod_mask_loss"), False
    )
    return configs.ConfigContainer(
        model=model,
        mixed_precision="bf16_mixed",
        tokenizer=configs.TokenizerConfig(tokenizer_type="NullTokenizer", vocab_size=256),
        dataset=configs.MockGPTDatasetConfig(
            seq_length=SEQ_LENGTH,
            random_seed=1,
            dataloader_type="single",
            num_workers=1,
            **no_resets,
        ),
        train=configs.TrainingConfig(train_iters=20, micro_batch_size=2, global_batch_size=8),
        validation=configs.ValidationConfig(eval_interval=20, eval_iters=1),
        optimizer=configs.OptimizerConfig(lr=1e-3, min_lr=1e-4, use_distributed_optimizer=True),
        scheduler=configs.SchedulerConfig(start_weight_decay=0.01, end_weight_decay=0.01),
        ddp=configs.DistributedDataParallelConfig(
            check_for_nan_in_grad=True, overlap_grad_reduce=True, overlap_param_gather=True
        ),
        logger=configs.LoggerConfig(log_interval=10, tensorboard_dir="runs/bridge"),
        checkpoint=configs.CheckpointConfig(),
    )


if __name__ == "__main__":
    pretrain(small_gpt(), forward_step)
