"""Runs Python in an environment with this checkout installed, making that environment first if need be.

python scripts/with_env.py scripts/demo.py
python scripts/with_env.py -m pytest
python scripts/with_env.py --stack openpi -m pytest
"""

import hashlib
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def prepare(stack: str) -> Path:
    """The environment's interpreter. It is installed again whenever the pins or the dependencies change."""
    constraints, folder = ROOT / "configs" / f"constraints-{stack}.txt", ROOT / f".venv-{stack}"
    if not constraints.exists():
        sys.exit(f"There is no {constraints}. The stacks are 'newest' and 'openpi'.")
    python, stamp = folder / "bin" / "python", folder / "installed-from"
    wanted = hashlib.sha256(constraints.read_bytes() + (ROOT / "pyproject.toml").read_bytes()).hexdigest()
    if not stamp.exists() or stamp.read_text() != wanted:
        print(f"Setting up {folder}. This happens once, and takes a minute or two.", file=sys.stderr)
        venv.create(folder, with_pip=True, symlinks=True)
        install = [python, "-m", "pip", "install", "--quiet", "--constraint", constraints, "--editable", ".[test,dev]"]
        if subprocess.run(install, cwd=ROOT).returncode:
            sys.exit(f"Installing into {folder} failed: see pip's message above.")
        stamp.write_text(wanted)
    return python


def main(arguments: list[str]) -> None:
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit(f"ckptkeeper needs Python 3.11 or later, and this is {sys.version.split()[0]}.")
    stack = "newest"
    if arguments[:1] == ["--stack"] and len(arguments) > 1:
        stack, arguments = arguments[1], arguments[2:]
    python = prepare(stack)
    os.environ["PATH"] = f"{python.parent}{os.pathsep}{os.environ.get('PATH', '')}"
    os.execv(python, [python, *arguments])


if __name__ == "__main__":
    main(sys.argv[1:])
