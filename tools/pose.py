import sys
from pathlib import Path

sys.path[0] = str(Path(__file__).resolve().parents[1])  # the clone need not be installed
from three_dreamers.probes.pose import main

main()
