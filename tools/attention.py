import sys
from pathlib import Path

sys.path[0] = str(Path(__file__).resolve().parents[1])  # the clone need not be installed
from three_dreamers.__main__ import run_command

if __name__ == "__main__":
    run_command("attention")
