"""Has an earlier commit's own code write what its users stored, and packs that beside this file.

    python tests/support/released/write.py d52eae0

The archive has a project for each of `scenario.TABLES`, with its run and the figures that the
commit showed for it, the objects of their mirrors, and captured calls if the commit had capture.
Tests read the archive, so they need no history.
"""

import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent


def anonymous(member):
    member.uid = member.gid = 0
    member.uname = member.gname = ""
    return member


def main(commit):
    with tempfile.TemporaryDirectory() as scratch:
        code, written = Path(scratch, "code"), Path(scratch, "written")
        code.mkdir()
        written.mkdir()
        archive = subprocess.check_output(["git", "archive", commit], cwd=HERE.parents[2])
        subprocess.run(["tar", "-x"], input=archive, cwd=code, check=True)
        paths = os.pathsep.join(map(str, (code / "src", code / "adapters", code)))
        # A copy, because stored errors name the file that raised them.
        command = [sys.executable, shutil.copy(HERE / "scenario.py", scratch)]
        subprocess.run(command, cwd=written, env=os.environ | {"PYTHONPATH": paths}, check=True)
        with tarfile.open(HERE / f"{commit}.tar.xz", "w:xz") as packed:
            packed.add(written, ".", filter=anonymous)


if __name__ == "__main__":
    main(sys.argv[1])
