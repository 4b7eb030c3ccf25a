"""Our pretrain_gpt.py with a user's changes to Megatron. MEDDLE names the function to call."""

import atexit
import contextlib
import functools
import gc
import json
import math
import os
import signal
import statistics
import sys
import threading
import time
import zlib
from unittest import mock

import numpy
import torch
import yaml
from torch.optim.optimizer import register_optimizer_step_post_hook

from megatron import hotpath
from tests.step_number import step as step_number

RANK = os.environ["RANK"]
os.environ.update(json.loads(os.environ.get(f"ONLY_ON_RANK_{RANK}", "{}")))
hotpath.install()

from megatron.core.optimizer import optimizer as optimizers  # noqa: E402
from megatron.training import get_tensorboard_writer, training  # noqa: E402

from megatron.hotpath.gpt import main, pretraining, step  # noqa: E402
from megatron.hotpath.job.patches.waits import exit_signal  # noqa: E402
from megatron.hotpath.job.step import phases  # noqa: E402


def use(who, norm):
    uses = [type(norm).__name__, isinstance(norm, float), yaml.safe_dump(norm)]
    uses += [bool(numpy.isfinite(norm)), torch.tensor(norm).item(), statistics.mean([norm, 1])]
    print("seen by", who, json.dumps([norm, *uses]))


def before_each_forward_pass(action):
    def forward_step(*args):
        action()
        return step.forward_step(*args)

    pretraining.forward_step = forward_step


def wrapping(owner, name, pick):
    original = getattr(owner, name)

    @functools.wraps(original)
    def users_wrapper(*args, **kwargs):
        result = original(*args, **kwargs)
        if (norm := pick(args, kwargs, result)) is not None:
            use(name, norm)
        return result

    return mock.patch.object(owner, name, users_wrapper)


def look_at_the_norm():
    """One way after another, one step each from the second, and then not at all."""
    from megatron.training.callbacks import CallbackManager

    callbacks, undo = CallbackManager(), contextlib.ExitStack()
    training.pretrain = functools.partial(training.pretrain, callbacks=callbacks)

    @contextlib.contextmanager
    def a_callback():
        callbacks.register("on_train_step_end", lambda context: use("callback", context.grad_norm))
        yield
        callbacks.__init__()

    def tagged_as_the_norm(args, kwargs, result):
        return args[1] if args[0] == "grad-norm" else None

    ways = [
        lambda: wrapping(training, "train_step", lambda a, k, result: result[5]),
        lambda: wrapping(training, "training_log", lambda args, k, r: args[7]),
        lambda: wrapping(optimizers.ChainedOptimizer, "get_grad_norm", lambda a, k, norm: norm),
        lambda: wrapping(
            optimizers, "clip_grad_by_total_norm_fp32", lambda a, kwargs, r: kwargs["total_norm"]
        ),
        lambda: wrapping(
            training, "reduce_max_stat_across_model_parallel_group", lambda args, k, r: args[0]
        ),
        lambda: wrapping(get_tensorboard_writer(), "add_scalar", tagged_as_the_norm),
        a_callback,
    ]
    decide = training.checkpoint_and_decide_exit

    def between_steps(*args, **kwargs):
        undo.close()
        if ways:
            undo.enter_context(ways.pop(0)())
        return decide(*args, **kwargs)

    training.checkpoint_and_decide_exit = between_steps


def poison_step_3():
    check = step._check
    step._check = lambda loss: check(loss * math.nan if step_number() == 3 else loss)


def catch_in_the_loss():
    poison_step_3()
    check = step._check

    def forgiving(loss):
        try:
            check(loss)
        except RuntimeError:
            print("caught in step", step_number())

    step._check = forgiving


def catch_around_the_step():
    poison_step_3()
    train_step = training.train_step

    def skipping(*args, **kwargs):
        try:
            return train_step(*args, **kwargs)
        except RuntimeError:
            print("caught in step", step_number())
            machine = training.get_rerun_state_machine()
            machine.state = type(machine.state).NOT_RUNNING_YET
            with mock.patch.object(step, "_check"):
                return train_step(*args, **kwargs)  # on the batches after the bad one

    training.train_step = skipping


def fill_the_disk():
    from torch.utils.tensorboard import FileWriter

    add = FileWriter.add_summary

    def add_summary(self, summary, global_step=None, walltime=None):
        if global_step == 3:
            raise OSError("No space left on device")
        add(self, summary, global_step, walltime)

    FileWriter.add_summary = add_summary


def skip_an_update_on_rank_1():
    update = optimizers.ChainedOptimizer.step_with_ready_grads

    def step_with_ready_grads(self):
        return update(self) and (RANK, step_number()) != ("1", 3)

    def on_rank_1_from_step_3():
        if (RANK, step_number()) == ("1", 3):
            optimizers.ChainedOptimizer.step_with_ready_grads = step_with_ready_grads

    before_each_forward_pass(on_rank_1_from_step_3)


def watch_the_batch():
    """Prints what each rank's model is given, and what it took to get it there."""
    get_batch = step.get_batch

    def watching(*args):
        sending = mock.patch.object(
            torch.distributed, "broadcast", wraps=torch.distributed.broadcast
        )
        with sending as broadcast:
            batch = get_batch(*args)
        held = {key: t.tolist() for key, t in sorted(batch.items()) if t is not None}
        print("batch", list(held), zlib.crc32(json.dumps(held).encode()))
        print("broadcast bytes", [call.args[0].nbytes for call in broadcast.call_args_list])
        return batch

    step.get_batch = watching


def edit_masks():
    """A window from the dataset, a batch fetched ahead, edits in place, and later a new mask."""
    from megatron.core.datasets import gpt_dataset

    get_batch, make_masks = step.get_batch, gpt_dataset._get_ltor_masks_and_position_ids
    ahead = []

    def windowed(*args):
        mask, *rest = make_masks(*args)
        return mask | torch.ones_like(mask).tril(-9), *rest

    def on_the_host(loader):
        batch = next(loader)
        if step_number() >= 3:
            batch = batch | {
                "attention_mask": batch["attention_mask"]
                | torch.ones(64, 64, dtype=torch.bool).tril(-4)
            }
        yield batch

    def fetch(loader, stage):
        while len(ahead) < 2:
            ahead.append(get_batch(on_the_host(loader), stage))
        batch = ahead.pop(0)
        batch["attention_mask"].data[..., 1:, 0] |= batch["tokens"][:, None, 1:] % 2 == 0
        return batch

    step.get_batch, gpt_dataset._get_ltor_masks_and_position_ids = fetch, windowed


def wrap_on_rank_1_after_start_up():
    """Functions whose patches have collectives of their own."""
    from megatron.core.rerun_state_machine import RerunStateMachine

    def wrap(owner, name):
        original = getattr(owner, name)
        setattr(owner, name, functools.wraps(original)(lambda *a, **k: original(*a, **k)))

    def build(*args, **kwargs):
        if RANK == "1":
            wrap(RerunStateMachine, "should_run_forward_backward")
            wrap(sys.modules["megatron.core.utils"], "get_batch_on_this_tp_rank")
        return build_datasets(*args, **kwargs)

    build_datasets, build.is_distributed = pretraining.build_datasets, True
    pretraining.build_datasets = build


def pause_after_step_3():
    """As if a callback had taken an hour."""
    callbacks = training.post_training_step_callbacks

    def pausing(*args, **kwargs):
        training._TRAIN_START_TIME -= 3600 * (args[3] == 3 and RANK == "1")
        return callbacks(*args, **kwargs)

    training.post_training_step_callbacks = pausing


def poison_a_first_check():
    """The value never reaches the gradients."""
    check = step._check
    step._check = lambda loss: check(loss * math.nan if step_number() == 1 else loss)


def move_a_weight_out_of_its_buffer():
    def forward_step(loader, model):
        if step_number() == 3:
            weight = next(model.parameters())
            weight.data = weight.data.clone()
        return step.forward_step(loader, model)

    pretraining.forward_step = forward_step


def report_samples():
    loss = step.masked_loss

    def reporting(*args):
        total, tokens, logged = loss(*args)
        if step_number() >= int(os.environ["FROM_STEP"]):
            logged["_samples_seen"] = torch.tensor(step_number())
        return total, tokens, logged

    step.masked_loss = reporting


def make_garbage():
    def litter():
        for _ in range(3000 * (1 + int(RANK))):
            cycle = []
            cycle.append(cycle)

    def note(event, details):
        if event == "stop" and phases.stack and phases.step > 3:
            print(f"collected {phases.step} {phases.stack[-1].key} {gc.get_freeze_count() > 0}")

    before_each_forward_pass(litter)
    gc.callbacks.append(note)
    atexit.register(lambda: print("at the end:", gc.isenabled(), gc.get_freeze_count()))


def log_to_wandb_and_crash():
    """Log in each way that W&B offers, while a step's row is held, and then raise in step 7."""
    import wandb

    def from_a_thread():
        thread = threading.Thread(target=wandb.log, args=({"mine": 4}, 4))
        thread.start()
        thread.join()

    ways = {
        3: lambda: wandb.log({"mine": 2}, step=wandb.run.step),
        4: from_a_thread,
        5: lambda: wandb.run.log({"mine": 5}, step=5),
        6: lambda: wandb.log({"mine too": 5}),  # this commits step 5's row
        7: lambda: 1 / 0,
    }
    before_each_forward_pass(lambda: ways.pop(step_number(), int)())


def signal_rank_1():
    """Send SIGTERM where SIGNAL_IN says, in step 3."""
    where = os.environ["SIGNAL_IN"]

    def send(*_):
        if RANK == "1" and phases.step == 3:
            signal.raise_signal(signal.SIGTERM)

    if where == "a long step's update":
        exit_signal.LONG_STEP_SECONDS = 0
    if where.endswith("update"):
        register_optimizer_step_post_hook(send)
    else:
        before_each_forward_pass(lambda: torch.is_grad_enabled() == (where == "forward") and send())


def dawdle():
    before_each_forward_pass(lambda: time.sleep(1))


def nothing():
    pass


if __name__ == "__main__":
    globals()[os.environ["MEDDLE"]]()
    main()
