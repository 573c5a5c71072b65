import os
from pathlib import Path

# Before any back end starts, and inherited by child processes: the user's cache is left alone.
os.environ["CUPRESSO_CACHE_DIR"] = str(Path(__file__).resolve().parent.parent / ".cache" / "cpu")
