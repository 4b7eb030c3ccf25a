"""Finds which modules allocated the tensors that are alive at a step's peak.

Each module labels the allocator's events while it runs, and we then replay those events.
"""

import collections
import re
import threading
from typing import Any

import torch
from torch.nn.modules import module as modules

CAN_LABEL = hasattr(torch.cuda.memory, "_set_memory_metadata")  # an older torch cannot
_MODEL = "the model itself (its loss)"
_OUTSIDE = "outside the model"
_BACKWARD = "backward pass"


class _Labels(threading.local):
    def __init__(self) -> None:
        self.stack: list[str] = []


def _label(text: str) -> None:
    torch.cuda.memory._set_memory_metadata(text)


class ByModule:
    """Records from its creation until `stop`."""

    def __init__(self, model: list[Any]) -> None:
        # Layers and experts differ only in their number, so they are summed.
        self._names = {
            id(module): re.sub(r"\b\d+\b", "*", re.sub(r"^(module\.?)+", "", name)) or _MODEL
            for chunk in model
            for name, module in chunk.named_modules()
        }
        self._labels = _Labels()
        self._hooks = [
            modules.register_module_forward_pre_hook(self._enter),
            modules.register_module_forward_hook(self._leave, always_call=True),
        ]
        torch.cuda.memory._record_memory_history(context=None, clear_history=True)
        _label(_OUTSIDE)

    def _enter(self, module: Any, inputs: Any) -> None:
        if not torch.compiler.is_compiling() and id(module) in self._names:
            self._labels.stack.append(self._names[id(module)])
            _label(self._labels.stack[-1])

    def _leave(self, module: Any, inputs: Any, output: Any) -> None:
        if not torch.compiler.is_compiling() and id(module) in self._names:
            self._labels.stack.pop()
            is_main = threading.current_thread() is threading.main_thread()
            _label(next(reversed(self._labels.stack), _OUTSIDE if is_main else ""))

    def stop(self) -> dict[str, int]:
        """Return the bytes under each label, at the moment when their sum was highest."""
        events = torch.cuda.memory._snapshot()["device_traces"][torch.cuda.current_device()]
        torch.cuda.memory._record_memory_history(None)
        for hook in self._hooks:
            hook.remove()
        owners: dict[int, str] = {}
        held: collections.Counter[str] = collections.Counter()
        at_peak, total, peak = held.copy(), 0, 0
        for event in events:
            if event["action"] == "alloc":
                owners[event["addr"]] = owner = event["user_metadata"] or _BACKWARD
                held[owner] += event["size"]
                total += event["size"]
                if total > peak:
                    at_peak, peak = held.copy(), total
            elif event["action"] == "free_requested" and event["addr"] in owners:
                held[owners.pop(event["addr"])] -= event["size"]
                total -= event["size"]
        return dict(+at_peak)
