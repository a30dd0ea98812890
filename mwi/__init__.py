"""Interpretability on worlds whose hidden state is known exactly.

The public names are listed in `__init__.pyi`. Each is imported on first use, as torch is slow to.
"""

import lazy_loader

__version__ = "0.8.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
