"""One pure step and one loop, for any Flax module, loss and rows.

The names are those in `__init__.pyi`. Each is imported when it is first used, so that the step needs neither Grain nor
Orbax.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
