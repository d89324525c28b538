"""Times the start of a Python that imports no framework, below `hostpin run` and without it."""

import json
import os
import statistics
import subprocess
import sys
import time

dump = "import json, os; print(json.dumps(dict(os.environ)))"
run = [sys.executable, "-m", "hostpin", "run", "--", sys.executable, "-c", dump]
arms = {"without": (os.environ, []), "below": (json.loads(subprocess.check_output(run)), [])}
for _ in range(200):
    for environment, times in arms.values():
        started = time.perf_counter()
        subprocess.run([sys.executable, "-c", "pass"], env=environment, check=True)
        times.append(1e3 * (time.perf_counter() - started))
without, below = (statistics.median(times) for _, times in arms.values())
print(f"{without:.2f} ms without, {below:.2f} ms below hostpin run: {below - without:+.2f} ms")
