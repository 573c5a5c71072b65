"""Records real Caffe's answers to tests/support/comparisons.py in this folder.

CAFFE_REFERENCE=<its prefix> .venv/bin/python -P tests/recorded/record.py
"""

import sys
from pathlib import Path

if __name__ == "__main__":
    folder = Path(__file__).resolve().parent
    sys.path.insert(0, str(folder.parent))
    from support.recording import record

    record(folder)
