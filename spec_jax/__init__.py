"""Lossless speculative decoding in JAX.

`__init__.pyi` lists the names. Each is imported on first use, so that the command line can answer
before JAX has loaded.
"""

import lazy_loader

__version__ = "0.1.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
