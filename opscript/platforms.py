"""What this interpreter can run, and since when it has run us."""

import os
import time

# Native code needs pthreads, and reads objects as 64-bit builds with a GIL lay them out.
HAS_NATIVE_CODE = os.name == "posix" and object.__basicsize__ == 16
IMPORTED_AT = time.time_ns()  # a file of ours that is newer may not be the one that runs
