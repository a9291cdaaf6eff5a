import os
import shutil
import tempfile


def pytest_configure(config):
    """Tests neither read nor fill the user's cache of native code."""
    folder = os.environ["OPSCRIPT_CACHE_DIR"] = tempfile.mkdtemp(prefix="opscript-tests-")
    config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))
