"""Installs one package as its users do, in empty environments outside the checkout, and runs it.

Usage: try_install.py PACKAGE [EXTRA], where the extra brings the framework.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
# Each would let a command see more than its own environment.
LEAKS = "PYTHONPATH", "UV_PROJECT_ENVIRONMENT", "UV_PYTHON", "VIRTUAL_ENV"


def main(package: str, extra: str = "") -> None:
    for name in LEAKS:
        os.environ.pop(name, None)
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        os.chdir(scratch)
        repository = commit_working_tree(scratch / "repository")
        wheel = build_wheel(repository / "packages" / package, scratch / "dist")
        git = f"git+{repository.as_uri()}#subdirectory=packages/{package}"
        try_source(package, extra, wheel.as_uri(), scratch / "from-wheel")
        try_source(package, extra, git, scratch / "from-git")


def run(*command: str | Path, status: int = 0) -> subprocess.CompletedProcess[str]:
    print("$", *command, flush=True)
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode != status:
        sys.exit(f"{result.stdout}{result.stderr}It exited {result.returncode}, not {status}.")
    return result


def commit_working_tree(repository: Path) -> Path:
    """Make a repository of its own, so that edits count, and the clone's history does not."""
    listed = run("git", "-C", ROOT, "ls-files", "-z", "--cached", "--others", "--exclude-standard")
    for name in listed.stdout.split("\0"):
        if (ROOT / name).is_file():
            (repository / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, repository / name)
    git = "git", "-C", repository, "-c", "user.name=install", "-c", "user.email="
    run(*git, "init")
    run(*git, "add", ".")
    run(*git, "commit", "--no-gpg-sign", "--no-verify", "--message=Copy the working tree")
    return repository


def build_wheel(source: Path, out: Path) -> Path:
    """Build an sdist and then a wheel from it, which must hold each file of `src`."""
    files = (path for path in (source / "src").rglob("*") if path.is_file())
    expected = {path.relative_to(source / "src").as_posix() for path in files}
    run("uv", "build", "--python", sys.executable, "--no-sources", "--out-dir", out, source)
    (wheel,) = out.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        if missing := expected.difference(archive.namelist()):
            sys.exit(f"{wheel.name} lacks {', '.join(sorted(missing))}")
    return wheel


def try_source(package: str, extra: str, url: str, environment: Path) -> None:
    run("uv", "venv", "--python", sys.executable, environment)
    install = "uv", "pip", "install", "--python", environment
    demo = environment / "bin" / package, "demo", "--json"
    if package == "step-timer":
        demo += (f"--framework={extra}",)
    run(*install, f"{package} @ {url}")
    if extra:
        refusal = run(*demo, status=2).stderr
        if [refusal.count(f"For {device}: pip install") for device in ("CPU", "GPU")] != [1, 1]:
            sys.exit(f"{refusal}With no framework, it must say once how to install one.")
        run(*install, f"{package}[{extra}] @ {url}")
    result = json.loads(run(*demo).stdout)
    if not result:
        sys.exit("The demo gave no result.")
    if package == "paddle-comm":
        try_bridge(environment / "bin" / package, result["program"])


def try_bridge(command: Path, program: dict[str, Any]) -> None:
    """The demo passes without the bridge, which was built against another copy of Paddle."""
    if not program.get("agrees"):
        sys.exit(f"The demo's fleet program did not give the serial losses: {program}")
    run(command, "doctor")
    if "on 2 ranks" not in run(command, "run", "--ranks=2", program["path"]).stdout:
        sys.exit("The fleet program printed no loss under paddle-comm run.")


if __name__ == "__main__":
    main(*sys.argv[1:])
