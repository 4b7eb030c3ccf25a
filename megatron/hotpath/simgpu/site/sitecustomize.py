"""Install the Python half of the simulated GPU. Python imports this module as it starts."""

import importlib
import importlib.util
import sys
from types import ModuleType
from typing import Any

# For each module, the function to call with it once it has been imported.
_HOOKS = {
    "torch": "simulated:install",
    "transformer_engine.common": "simulated.engine_values:install",
    "megatron.core.fusions.fused_row_copy": "simulated.row_copy_values:install",
    "megatron.core.fusions.fused_swiglu_triton": "simulated.swiglu_values:install",
    "megatron.core.transformer.moe.token_dispatcher": "simulated.routing:install",
    "megatron.training.training": "simulated.alone:make_it_train",
}


class _AfterImport:
    searching = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in _HOOKS or self.searching:
            return None
        self.searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self.searching = False
        if spec is not None:
            execute = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                home, function = _HOOKS[name].split(":")
                getattr(importlib.import_module(home), function)(module)

            spec.loader.exec_module = exec_module
        return spec


sys.meta_path.insert(0, _AfterImport())
