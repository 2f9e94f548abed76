"""Puts the extension module and the command into the wheel, which maturin cannot do for both at once."""

import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from hatchling.builders.config import BuilderConfig
from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from packaging.tags import platform_tags

PROGRAMS = ["kubectl-vigil", "kubectl_complete-vigil"]
LIBRARIES = {"win32": "kube_vigil_python.dll", "darwin": "libkube_vigil_python.dylib"}


class Hook(BuildHookInterface[BuilderConfig]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        # `cargo xtask` has built them already.
        built = Path(os.environ.get("KUBE_VIGIL_BUILT") or self.build())
        module, suffix = ("_native.pyd", ".exe") if sys.platform == "win32" else ("_native.abi3.so", "")
        library = LIBRARIES.get(sys.platform, "libkube_vigil_python.so")
        build_data["force_include"][str(built / library)] = f"kube_vigil/{module}"
        build_data["shared_scripts"] = {str(built / (name + suffix)): name + suffix for name in PROGRAMS}
        # The first that names a C library says how new that must be: as new as this machine's.
        platform = min(platform_tags(), key=lambda tag: tag.startswith("linux_"))
        build_data.update(pure_python=False, tag=f"cp310-abi3-{platform}")

    def build(self) -> Path:
        target = Path(self.root, os.environ.get("CARGO_TARGET_DIR", "target"))
        cargo = ["cargo", "build", "--locked", "--release", "--config=profile.release.strip=true"]
        packages = ["--package=kubectl-vigil", "--package=kube-vigil-python"]
        subprocess.run([*cargo, *packages, f"--target-dir={target}"], cwd=self.root, check=True)
        return target / "release"
