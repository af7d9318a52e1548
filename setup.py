import re
from pathlib import Path

from setuptools import find_packages, setup
from setuptools.command.build_py import build_py

HERE = Path(__file__).parent


class BuildWithStartupFile(build_py):
    """Put mmguard.pth at the root of the wheel, where Python runs it at start-up."""

    def run(self):
        super().run()
        editable = getattr(self, "editable_mode", False)
        root = self.get_finalized_command("install").install_lib if editable else self.build_lib
        self.mkpath(root)
        self.copy_file("mmguard.pth", str(Path(root, "mmguard.pth")))


setup(
    name="mmguard",
    version=re.search(r'__version__ = "(.+)"', (HERE / "mmguard/__init__.py").read_text())[1],
    description="Keeps MMDetection training alive through bad data and NaNs, and names the cause",
    long_description=(HERE / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="Apache-2.0",
    python_requires=">=3.7",
    packages=find_packages(include=["mmguard", "mmguard.*"]),
    py_modules=["_mmguard_boot"],
    package_data={
        "mmguard": [".mim/model-index.yml", "py.typed", "report/templates/*", "errors/data/*"]
    },
    install_requires=re.findall(r"(?m)^\w.*", (HERE / "requirements.txt").read_text()),
    extras_require={
        "mim": ["mmengine>=0.7.1,<1", "mmcv>=2.0.0,<2.2", "mmdet>=3.0.0,<4"],
        "charts": ["matplotlib>=3.3"],  # MMDetection brings it; it needs numpy
        "fast": ['hotcoco>=1.3,<2; python_version >= "3.10"'],  # any numpy from 1.22 serves it
    },
    entry_points={"console_scripts": ["mmguard = mmguard.cli:main"]},
    cmdclass={"build_py": BuildWithStartupFile},
    classifiers=[
        "Programming Language :: Python :: 3",
        "Topic :: Scientific/Engineering :: Image Recognition",
    ],
)
