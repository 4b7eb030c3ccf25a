"""The hooks that take a job through start-up and a few steps, measure it, and end it."""

import contextlib
import importlib
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from megatron.hotpath.engine import Call, Patch, Swap
from megatron.hotpath.job.loops import BRIDGE, MEGATRON_LM, Loop
from megatron.hotpath.planner import messages
from megatron.hotpath.planner.rank import data, flags
from megatron.hotpath.planner.rank.activations import CAN_LABEL, ByModule
from megatron.hotpath.planner.rank.meter import Meter

_LOOP = "megatron.training.training"
_OTHER_LOOP = "plan follows Megatron-LM's flags and its `pretrain`, and this script has other ones"
_SKIPPED = (
    "megatron.training.initialize:_compile_dependencies",  # it runs `make` in the user's checkout
    "megatron.core.pipeline_parallel.utils:set_ideal_affinity_for_current_gpu",  # it needs NVML
    # It checks values from the other ranks.
    "megatron.core.distributed.fsdp.src.megatron_fsdp.uneven_dtensor:validate_uneven_dtensor",
)
_TOKENIZERS = (
    "megatron.core.tokenizers.utils.build_tokenizer",
    "megatron.training.tokenizer.tokenizer",  # up to Core 0.16
)


def _simulated(name: str) -> Any:
    return importlib.import_module(f"simulated.{name}")


def _retries() -> int:
    return int(torch.cuda.memory_stats()["num_alloc_retries"])


class DryRun:
    """Modules that import Megatron are imported late, so that a script's own tree comes first."""

    _args: Any = None
    _run: flags.Run

    def __init__(self, request: messages.Request, folder: Path) -> None:
        self._request, self._folder = request, folder
        self._outcome, self._meter = messages.Outcome(), Meter()
        self._by_module: ByModule | None = None
        self._kept: list[int] = []
        self._step = 0
        self._described = self._updated = False

    # The endings.

    def _exit(self) -> NoReturn:
        self._outcome.communicators = _simulated("library").communicators.value
        messages.write(self._folder / messages.OUTCOME, self._outcome)
        sys.stdout.flush()
        os._exit(0)

    def refuse(self, reason: str) -> NoReturn:
        self._outcome.refusal = reason
        self._exit()

    def fail(self, error: Exception) -> NoReturn:
        traceback.print_exception(error)
        place = traceback.extract_tb(error.__traceback__)[-1]
        text = " ".join(str(error).split())[:500] or f"`{place.line}`"
        if isinstance(error, flags.Refusal):
            self.refuse(text)
        if isinstance(error, torch.OutOfMemoryError) and self._described:
            self._meter.begin("")
            self._take_peaks()
            self._outcome.out_of_memory = True
            self._exit()
        is_a_check = isinstance(error, AssertionError | ValueError | NotImplementedError)
        is_megatrons = any(f"/megatron/{part}/" in place.filename for part in ("core", "training"))
        where = f"{Path(place.filename).name}:{place.lineno}"
        is_validating = self._args is None and not isinstance(error, ImportError)
        if is_megatrons and not self._described and (is_a_check or is_validating):
            self.refuse(f"Megatron refuses these flags: {text}")
        if is_megatrons and is_a_check:  # by now, the simulation could also be the cause
            self.refuse(f"Megatron stopped the job in {self._meter.phase}, at {where}: {text}")
        self._outcome.error = f"{type(error).__name__} in {self._meter.phase}, at {where}: {text}"
        self._exit()

    def _take_peaks(self) -> None:
        self._outcome.peaks, self._outcome.reserved = dict(self._meter.peaks), self._meter.reserved

    def _warn(self, text: str) -> None:
        self._outcome.warnings.append(text)

    # Start-up.

    @contextlib.contextmanager
    def _validating(self, args: Any, call: Call) -> Iterator[None]:
        self._outcome.warnings += flags.before_validation(args)
        yield
        self._args, self._run = args, flags.adapt(args, self._folder)
        self._outcome.warnings += self._run.warnings
        self._outcome.overlap_buffers = self._run.overlap_buffers

    def _making_groups(self, call: Call) -> None:
        if self._args is None:
            self.refuse(_OTHER_LOOP)

    @contextlib.contextmanager
    def _setting_up(self, call: Call) -> Iterator[None]:
        from megatron.hotpath.planner.rank import shape

        vocabulary = MEGATRON_LM.setting("tokenizer", "padded_vocab_size")
        described = shape.describe(self._args, self._run, vocabulary or self._args.vocab_size or 0)
        messages.write(self._folder / messages.SHAPE, described)
        self._described = True
        yield
        self._meter.model, self._meter.optimizer = call.result[:2]

    def _building_datasets(self, call: Call) -> None:
        data.build_datasets(call, self._args, self._run.steps, self._warn)

    # Checkpoints and evaluation.

    @contextlib.contextmanager
    def _in_phase(self, phase: str) -> Iterator[None]:
        earlier = self._meter.phase
        self._meter.begin(phase)
        yield
        self._meter.begin(earlier)

    def _try(self, phase: str, work: Callable[[], None]) -> None:
        """Simulate a save or a load. Without it, the rest of the plan is still worth having."""
        if (kind := self._args.ckpt_format) != "torch_dist":
            return self._warn(f"{phase} is not in the peak: --ckpt-format {kind} is not simulated")
        with self._in_phase(phase):
            try:
                work()
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                traceback.print_exception(error)
                self._warn(f"{phase} is not in the peak: it failed with {error!r:.200}")

    def _loading(self, call: Call) -> None:
        from megatron.hotpath.planner.rank import checkpoints

        model, optimizer, scheduler = list(call.arguments.values())[:3]
        self._meter.model, self._meter.optimizer = model, optimizer
        with_optimizer = self._run.loads_optimizer
        self._try("loading", lambda: checkpoints.load(model, optimizer, scheduler, with_optimizer))
        call.skip((0, 0))  # the iteration, and the FLOPs so far

    def _saving(self, loop: Loop, call: Call) -> None:
        from megatron.hotpath.planner.rank import checkpoints

        model, optimizer, scheduler = list(call.arguments.values())[1:4]
        self._try("saving", lambda: checkpoints.save(model, optimizer, scheduler))
        call.skip(None)

    # The steps.

    @contextlib.contextmanager
    def _stepping(self, loop: Loop, call: Call) -> Iterator[None]:
        self._step, self._updated, retries = self._step + 1, False, _retries()
        self._meter.begin("step")
        if self._step == self._run.steps and self._request.by_module and CAN_LABEL:
            self._by_module = ByModule(self._meter.model)
        yield
        if not self._updated and self._meter.optimizer.get_parameters():
            raise RuntimeError(f"step {self._step} made no update")
        self._outcome.retries_in_a_step = _retries() - retries

    @contextlib.contextmanager
    def _forward(self, call: Call) -> Iterator[None]:
        before = torch.cuda.memory_allocated()
        yield
        if self._step == self._run.steps and self._meter.phase == "step":
            self._kept.append(torch.cuda.memory_allocated() - before)

    def _updating(self, *_: object) -> None:
        if self._meter.phase == "step":
            if self._by_module:
                self._outcome.by_module, self._by_module = self._by_module.stop(), None
            self._updated = True
            self._meter.begin("update")
        elif self._meter.phase == "start-up" and self._meter.model:  # the set-up is over
            self.refuse(_OTHER_LOOP)

    @contextlib.contextmanager
    def _logging(self, loop: Loop, call: Call) -> Iterator[None]:
        yield
        if self._step < self._run.steps:
            return
        self._meter.begin("update")
        outcome, meter = self._outcome, self._meter
        if self._step == self._run.steps:
            self._take_peaks()
            outcome.kept_by_a_pass = max(min(self._kept, default=0), 0)
            if self._args.expert_model_parallel_size > 1 and self._request.imbalance > 1:
                _simulated("routing").imbalance = self._request.imbalance
                return
        else:
            outcome.imbalanced_allocated = max(peak.allocated for peak in meter.peaks.values())
            outcome.imbalanced_reserved = meter.reserved
        outcome.finished = True
        self._exit()

    def patch(self) -> Patch:
        def tokenizer(call: Call) -> None:
            data.build_tokenizer(call, self._warn)

        register_optimizer_step_pre_hook(self._updating)
        return Patch(
            name="plan",
            reason="Ends the job after a few steps, and reports its memory to `hotpath plan`.",
            swaps=(
                MEGATRON_LM.around_validation(self._validating),
                BRIDGE.hook("initialize", lambda *_: self.refuse(_OTHER_LOOP), optional=True),
                Swap(
                    "megatron.core.parallel_state:initialize_model_parallel",
                    hook=self._making_groups,
                ),
                *(
                    Swap(name, hook=lambda call: call.skip(None), optional=True)
                    for name in _SKIPPED
                ),
                *(Swap(f"{m}:build_tokenizer", hook=tokenizer, optional=True) for m in _TOKENIZERS),
                Swap(f"{_LOOP}:setup_model_and_optimizer", hook=self._setting_up),
                Swap(f"{_LOOP}:build_train_valid_test_datasets", hook=self._building_datasets),
                Swap("megatron.training.checkpointing:load_checkpoint", hook=self._loading),
                Swap("megatron.core.pipeline_parallel.schedules:forward_step", hook=self._forward),
                Swap(
                    "megatron.core.transformer.cuda_graphs:TECudaGraphHelper.create_cudagraphs",
                    hook=lambda call: self._in_phase("capture"),
                    optional=True,
                ),
                MEGATRON_LM.hook("save", self._saving),
                MEGATRON_LM.hook("evaluate", lambda *_: self._in_phase("evaluation")),
                MEGATRON_LM.hook("train_step", self._stepping),
                MEGATRON_LM.hook("log", self._logging),
            ),
            essential=True,
        )
