"""Each Python process under ``oomguard run`` finds this on its PYTHONPATH, and runs it first."""

import os
import sys
from contextlib import suppress

sys.path[:] = [each for each in sys.path if each != os.path.dirname(__file__)]
with suppress(ImportError):  # the child may be another installation of Python
    from oomguard._job import guard_child

    guard_child()

_ours = sys.modules.pop(__name__)
try:
    __import__(__name__)  # the user's own, or the system's
except ModuleNotFoundError as error:
    if error.name != __name__:
        raise
    sys.modules[__name__] = _ours
