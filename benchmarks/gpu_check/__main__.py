"""Put the checkout and the carried wheels on the path, then start the check."""

import os
import pathlib
import sys
import tempfile
import zipfile

_ROOT = pathlib.Path(__file__).resolve().parents[2]

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as site:
        # Unpacked, as compiled modules cannot be imported from an archive.
        for wheel in sorted((_ROOT / "carry").glob("*.whl")):
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(site)
        sys.path.insert(0, site)
        folders = [site, str(_ROOT), os.environ.get("PYTHONPATH")]
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
        os.environ["JAXOPS_CACHE_DIR"] = site  # "auto" is checked untuned

        from benchmarks.gpu_check.command import main

        sys.exit(main())
