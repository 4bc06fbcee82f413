"""Foundation models of event logs, in JAX and Flax.

The public names are those in `__init__.pyi`. Each is imported when it is first used, so that the command line starts
quickly and an export scores without JAX.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
