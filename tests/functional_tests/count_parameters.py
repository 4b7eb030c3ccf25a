"""Validate flags as rank 0 of WORLD_SIZE, build the model with no memory, and save both."""

import json
from pathlib import Path

from megatron import hotpath

hotpath.install()


def main():
    import torch
    from megatron.core import parallel_state
    from megatron.training import arguments, global_vars

    from megatron.hotpath.gpt.model import build_model
    from megatron.hotpath.gpt.pretraining import run_config

    args = arguments.parse_and_validate_args()
    config = run_config(args)
    config.finalize()
    global_vars.initialize_runtime_services(args)
    args.padded_vocab_size = config.model.vocab_size
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    parallel_state.initialize_model_parallel()

    config = arguments.core_transformer_config_from_args(global_vars.get_args())
    config.perform_initialization = False
    torch.cuda.current_device = lambda: "meta"
    with torch.device("meta"):
        model = build_model(config)
    parameters = sum(parameter.numel() for parameter in model.parameters())
    Path("result.json").write_text(json.dumps(vars(args) | {"parameters": parameters}, default=str))


if __name__ == "__main__":
    main()
