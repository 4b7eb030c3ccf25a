"""As upstream's data and checkpoint tools: it takes Megatron's flags, and never trains."""

from megatron.training import arguments

args = arguments.parse_and_validate_args()
print("the tool ran with", args.transformer_impl)
