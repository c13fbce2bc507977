"""Sees that the build and a run have their packages, and takes those that are missing from wheels.

It installs into a folder of its own, as a node's environment may be read-only. Nothing here imports
the package.
"""

import argparse
import re
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

from .commands import PACKAGES, ROOT

# These serve only downloads, tables or TIFF files, and no stage needs them.
DISPENSABLE = "pooch", "openpyxl", "beautifulsoup4", "tifffile", "imagecodecs"


def required() -> list[str]:
    """The names of all that the build and the package depend on."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    entries = project["build-system"]["requires"] + project["project"]["dependencies"]
    return [re.match(r"[\w.-]+", entry)[0] for entry in entries]


def version(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def install_missing(wheels: Path, target: Path) -> None:
    """A package that the node has is never replaced, as its torch may depend on that version."""
    if new := [path for path in wheels.glob("*.whl") if not version(path.name.split("-")[0])]:
        pip = "-m", "pip", "install", "--no-index", "--no-deps", "--target", target
        subprocess.run([sys.executable, *pip, *new], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--wheels", type=Path, default=ROOT / "wheels", help="default: wheels")
    parser.add_argument("--target", type=Path, default=PACKAGES, help="it must be on PYTHONPATH")
    arguments = parser.parse_args()
    install_missing(arguments.wheels, arguments.target)
    versions = {name: version(name) for name in required()}
    python = "{}.{}".format(*sys.version_info)
    found = (f"{name} {number}" for name, number in versions.items() if number)
    print(f"Installed: Python {sys.version.split()[0]}", *found, sep=", ")
    if missing := [name for name in versions if not versions[name] and name not in DISPENSABLE]:
        download = f"pip download --dest wheels --only-binary :all: --python-version {python}"
        sys.exit(
            f"Missing: {', '.join(missing)}. On a machine that is online, run `{download} "
            f"{' '.join(missing)}` in the source folder, and bring `wheels` along."
        )


if __name__ == "__main__":
    main()
