"""The fork server imports this, so that the programs that fork from it import almost nothing."""

import gc
import os
from importlib import import_module

gc.disable()  # a collection in a fork would copy every page of the frameworks

for name in os.environ["WARM_MODULES"].split():
    import_module(name)
