"""For the scripts that tests run inside a job."""


def step():
    """The step under way in Megatron-LM's loop, from 1, on any Core."""
    from megatron.training import global_vars

    if not hasattr(global_vars.get_args(), "iteration") and hasattr(global_vars, "get_train_state"):
        return global_vars.get_train_state().iteration + 1
    return getattr(global_vars.get_args(), "curr_iteration", -1) + 1
