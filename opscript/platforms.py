"""What this interpreter can run."""

import os

# Native code needs pthreads, and reads objects as 64-bit builds with a GIL lay them out.
HAS_NATIVE_CODE = os.name == "posix" and object.__basicsize__ == 16
