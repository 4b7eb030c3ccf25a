"""The variables and functions of the preloaded library that Python uses."""

import ctypes

_library = ctypes.CDLL("libcuda.so.1")

has_values = ctypes.c_int.in_dll(_library, "simgpu_values")
kernel_us = ctypes.c_double.in_dll(_library, "simgpu_kernel_us")
launches = ctypes.c_long.in_dll(_library, "simgpu_launches")
communicators = ctypes.c_long.in_dll(_library, "simgpu_communicators")
captured_calls = ctypes.c_long.in_dll(_library, "simgpu_captured_calls")

computed_in_python = _library.simgpu_computed_in_python
kernel = _library.simgpu_kernel
kernel.argtypes = [ctypes.c_void_p]
repeat_call = _library.simgpu_repeat_call
repeat_call.argtypes = [ctypes.c_long]
