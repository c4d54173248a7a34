"""Asks the CUDA driver whether this process has initialised it."""

import ctypes
import os

_NOT_INITIALIZED = 3
_STUB_LIBRARY = 34  # The toolkit's stub, which is no driver.


def may_be_initialised() -> bool:
    """False only if no driver is loaded, or the driver itself says that `cuInit` is yet to come.

    `torch.cuda.is_initialized()` cannot tell: many calls reach `cuInit` and leave it False.
    """
    try:
        driver = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
    except OSError:
        return False
    if not hasattr(driver, "cuDeviceGetCount"):
        return True
    status = driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int()))
    return status not in (_NOT_INITIALIZED, _STUB_LIBRARY)
