"""Fills the wheel with what packaging/wheel-files makes."""

import os
import platform
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class WheelHook(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self.files = tempfile.TemporaryDirectory()
        subprocess.run(["packaging/wheel-files", self.files.name], cwd=self.root, check=True)
        # Without it, as for `pip install`, the wheel is only for the machine that builds it.
        portable = os.environ.get("SOFTEFA_PORTABLE")
        runs_on = f"manylinux_2_28_{portable}" if portable else f"linux_{platform.machine()}"
        build_data["tag"] = f"py3-none-{runs_on}"
        build_data["pure_python"] = False
        for key, folder in ("shared_scripts", "bin"), ("shared_data", "data"):
            top = Path(self.files.name, folder)
            build_data[key] = {str(path): str(path.relative_to(top)) for path in top.rglob("*") if path.is_file()}
