"""What pyproject.toml cannot say: two source roots, the optional kernel and the start-up file."""

import os
import sys
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.build_py import build_py


class BuildWithStartupFile(build_py):
    def run(self) -> None:
        super().run()
        if self.editable_mode:
            self.copy_file("hyperhooks.pth", self.get_finalized_command("install").install_lib)
            return
        self.copy_file("hyperhooks.pth", self.build_lib)
        # `hyperhooks explain` prints these pages.
        self.copy_tree("docs/findings", os.path.join(self.build_lib, "hyperhooks", "findings_docs"))


KERNEL_SOURCES = Path("hyperhooks/tensors/native")
# These come after the user's CFLAGS, where fast math would hide every NaN.
KERNEL_FLAGS = ["-O3", "-g0", "-pthread", "-fvisibility=hidden", "-fno-fast-math"]
kernel = Extension(
    "hyperhooks.tensors._kernel",
    sources=sorted(path.as_posix() for path in KERNEL_SOURCES.glob("*.c")),
    depends=sorted(path.as_posix() for path in KERNEL_SOURCES.glob("*.h")),
    define_macros=[("Py_LIMITED_API", "0x030A0000")],
    extra_compile_args=[] if sys.platform == "win32" else KERNEL_FLAGS,
    libraries=["m", "dl", "pthread"] if sys.platform == "linux" else [],
    py_limited_api=True,
    optional=True,
)

setup(
    packages=[
        *find_packages(include=["hyperhooks*"]),
        "hyperhooks.integrations",
        *(f"hyperhooks.integrations.{name}" for name in find_packages("integrations")),
    ],
    package_dir={"hyperhooks": "hyperhooks", "hyperhooks.integrations": "integrations"},
    package_data={"": ["py.typed", "*.pyi", "templates/*"]},
    ext_modules=[kernel],
    cmdclass={"build_py": BuildWithStartupFile},
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
