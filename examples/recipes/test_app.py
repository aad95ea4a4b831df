"""A test that runs a program, as any might. It knows nothing of softefa."""

import subprocess


def test_app():
    subprocess.run(["./app"], check=True, timeout=60)
