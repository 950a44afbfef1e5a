import subprocess
import sys

from tests.support.sandbox import ROOT


def test_the_benchmark_runs(tmp_path):
    sizes = ["--small", "--vram=32M", "--prompt-tokens=260", "--decode-tokens=3", "--rounds=1"]
    command = [sys.executable, "-m", "benchmarks.gpu", *sizes, "--no-peer", f"--keep={tmp_path}"]
    said = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert said.returncode == 0, said.stderr
    assert said.stdout.count("tokens/s") == 3
