"""A loop on Megatron Core alone, which never mentions hotpath unless it is told to.

Its one argument is a JSON object of `Options`, which give it other loops' shapes and plant faults.
"""

import contextlib
import dataclasses
import json
import os
import signal
import sys
import threading
import time

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.tensor_parallel.random import model_parallel_cuda_manual_seed
from megatron.core.transformer import TransformerConfig

LENGTH, WORDS, SAMPLES, MICROBATCHES = 32, 128, 2, 2


@dataclasses.dataclass
class Options:
    steps: int = 12
    first: int | None = None  # number the steps from this, with `hotpath.step`
    stages: int = 1
    plain: bool = False  # call the model, and no schedule
    adams: int = 0  # so many of torch's optimizers, in place of Core's
    closure: bool = False
    eval_mode: bool = False
    schedules: int = 1  # for each update
    thread: bool = False
    critic: bool = False
    only_critic: bool = False
    imports: str = ""
    teacher: bool = False  # a frozen model runs before each step, with gradients on
    in_except: bool = False  # each step runs while an error is handled
    idle: bool = False  # the last rank takes no step
    leak: int = 0  # bytes on the GPU in each step
    # After each fourth update:
    rollout: list[float] | None = None  # each rank's seconds
    extras: bool = False  # a forward-only pass, offloading and a save
    rebuild: bool = False
    # Faults on the last rank.
    slow: float = 0
    where: str = "forward"  # or "outside", or "critic"
    hang_at: int = 0
    error_at: int = 0
    nan_at: int = 0
    skips: tuple[int, ...] = ()  # the steps in which all ranks make no update
    ending: str = ""  # "kill" or "exit"


class Trainer:
    def __init__(self, options, is_critic=False):
        self.options, self.is_critic, self.number = options, is_critic, 0
        self.is_last = dist.get_rank() == dist.get_world_size() - 1
        torch.manual_seed(1)
        model_parallel_cuda_manual_seed(1)
        config = TransformerConfig(
            num_layers=2,
            hidden_size=64,
            num_attention_heads=4,
            pipeline_model_parallel_size=options.stages,
            pipeline_dtype=torch.float32,
            finalize_model_grads_func=None if options.schedules > 1 else finalize_model_grads,
        )
        self.gpt = GPTModel(
            config,
            get_gpt_layer_local_spec(),
            WORDS,
            LENGTH,
            pre_process=parallel_state.is_pipeline_first_stage(),
            post_process=parallel_state.is_pipeline_last_stage(),
            position_embedding_type="rope",
        )
        if is_critic:
            self.gpt.output_layer = ValueHead(64, 1)
        self.gpt.cuda().train(not options.eval_mode)
        checked = DistributedDataParallelConfig(check_for_nan_in_grad=True)
        self.model = DistributedDataParallel(config, checked, self.gpt)
        weights = list(self.gpt.parameters())
        self.optimizers = [
            torch.optim.Adam(weights[i :: options.adams], lr=1e-3) for i in range(options.adams)
        ] or [get_megatron_optimizer(OptimizerConfig(lr=1e-3, clip_grad=1.0), [self.model])]
        self.kept = []
        if options.teacher:
            self.teacher = GPTModel(config, get_gpt_layer_local_spec(), WORDS, LENGTH)
            self.teacher.requires_grad_(False)
        self.source = torch.Generator().manual_seed(parallel_state.get_data_parallel_rank())

    def plant(self, where):
        options = self.options
        if not self.is_last or where != options.where:
            return
        if options.slow:
            time.sleep(options.slow)  # the straggler
        if self.number == options.hang_at:
            time.sleep(600)  # the hang
        if self.number == options.error_at:
            raise LookupError("planted")  # the error

    def forward(self, _data, model):
        text = torch.randint(WORDS, (SAMPLES, LENGTH + 1), generator=self.source).cuda()
        self.plant("critic" if self.is_critic else "forward")
        positions = torch.arange(LENGTH, device=text.device).expand(SAMPLES, -1)
        labels = None if self.is_critic else text[:, 1:].contiguous()
        scale = float("nan") if self.is_last and self.number == self.options.nan_at else 1.0

        def loss_of(output):
            loss = output.square().mean() * scale
            return loss, loss.detach().clone()

        return model(text[:, :-1], positions, None, labels=labels), loss_of

    def passes(self, forward_only=False):
        if not self.options.plain:
            return get_forward_backward_func()(
                forward_step_func=self.forward,
                data_iterator=None,
                model=[self.model],
                num_microbatches=MICROBATCHES,
                seq_length=LENGTH,
                micro_batch_size=SAMPLES,
                forward_only=forward_only,
            )
        losses = []
        for _ in range(MICROBATCHES):
            output, loss_of = self.forward(None, self.model)
            losses.append(loss_of(output)[0])
            if not forward_only:
                losses[-1].backward()
        return losses

    def gradients(self):
        self.losses = [loss for _ in range(self.options.schedules) for loss in self.passes()]
        if self.options.plain or self.options.schedules > 1:
            finalize_model_grads([self.model])
        for weight in self.gpt.parameters() if self.options.adams else ():
            weight.grad = weight.main_grad

    def step(self, number):
        self.number = number
        self.model.zero_grad_buffer()
        for optimizer in self.optimizers:
            optimizer.zero_grad()
        self.plant("outside")
        if self.options.teacher:
            self.forward(None, self.teacher)
        if self.options.leak:
            self.kept.append(torch.empty(self.options.leak, dtype=torch.uint8, device="cuda"))
        if self.options.closure:
            self.optimizers[0].step(self.gradients)
        else:
            self.gradients()
            for optimizer in () if number in self.options.skips else self.optimizers:
                optimizer.step()
        if self.losses:
            print("loss", sum(self.losses).item(), flush=True)  # the loop's own wait

    def extras(self):
        with torch.no_grad():
            self.passes(forward_only=True)
        self.gpt.to(next(self.gpt.parameters()).device)
        if dist.get_rank() == 0:
            torch.save(SlowToSave(), "weights.pt")


class ValueHead(torch.nn.Linear):
    gather_output = sequence_parallel = False

    def forward(self, hidden, **_options):
        return super().forward(hidden), None


class SlowToSave:
    def __reduce__(self):
        time.sleep(0.5)
        return int, ()


def start(options, generation=0):
    """Make the process groups, and return the trainers."""
    on_a_gpu = torch.cuda.is_available()
    if on_a_gpu:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    store = dist.FileStore(f"store-{os.environ['MASTER_PORT']}-{generation}", size)
    dist.init_process_group("nccl" if on_a_gpu else "gloo", store=store, rank=rank, world_size=size)
    parallel_state.initialize_model_parallel(pipeline_model_parallel_size=options.stages)
    roles = [True] if options.only_critic else [True, False] if options.critic else [False]
    return [Trainer(options, is_critic) for is_critic in roles]


def numbered(options, number):
    if options.first is None:
        return contextlib.nullcontext()
    from megatron import hotpath

    return hotpath.step(options.first + number - 1, tokens=1000)


def take_a_step(options, trainer, number):
    if options.idle:  # with no collective, so that one rank can do it alone
        if not trainer.is_last:
            trainer.forward(None, trainer.gpt)[0].sum().backward()
            torch.optim.SGD(trainer.gpt.parameters()).step()
    elif options.in_except:
        try:
            raise MemoryError
        except MemoryError:
            trainer.step(number)
    else:
        trainer.step(number)


def train(options, trainers):
    for number in range(1, options.steps + 1):
        with numbered(options, number):
            for index in range(len(trainers)):
                take_a_step(options, trainers[index], number)
        if number % 4:
            continue
        if options.rollout:
            time.sleep(options.rollout[dist.get_rank()])  # the rollout
        if options.extras:
            trainers[-1].extras()
        if options.rebuild:
            parallel_state.destroy_model_parallel()
            dist.destroy_process_group()
            trainers[:] = start(options, number)


def main():
    options = Options(**json.loads(sys.argv[1]))
    if options.imports:
        __import__(options.imports)
    trainers = start(options)
    if options.thread:
        (thread := threading.Thread(target=train, args=(options, trainers))).start()
        thread.join()
    else:
        train(options, trainers)
    if options.ending == "kill":
        time.sleep(0.3)
        os.kill(os.getpid(), signal.SIGKILL)
    if options.ending == "exit":
        sys.exit(5)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
