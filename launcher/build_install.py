"""Runs in the VM of an image build: installs with pip, and writes the new files to stdout as a tar.

Its arguments are pip's. The owner trusts nothing that it writes.
"""
import glob
import os
import py_compile
import re
import subprocess
import sys
import tarfile
from importlib.util import cache_from_source

STAGE = "/tmp/stage"


def project(folder):
    return re.sub(r"[_.]+", "_", os.path.basename(folder).split("-")[0]).lower()


def replaced():
    """Yields the image's files that belong to other versions of what was installed."""
    from importlib.metadata import Distribution

    for top, folders, _ in os.walk(STAGE):
        new = {project(name) for name in folders if name.endswith(".dist-info")}
        if not new:
            continue
        folders.clear()
        site = top[len(STAGE):]
        for old in glob.glob(glob.escape(site) + "/*.dist-info"):
            if project(old) in new:
                files = {os.path.normpath(str(file.locate())) for file in Distribution.at(old).files or []}
                files |= {cache_from_source(file) for file in files if file.endswith(".py")}
                yield from files
                # An empty folder could still be imported.
                yield from (folder for folder in set(map(os.path.dirname, files)) if folder.startswith(site + "/") and set(walk(folder)) <= files)
                yield old


def walk(root):
    for top, folders, files in os.walk(root):
        folders.sort()
        for name in sorted(files):
            yield os.path.join(top, name)


os.makedirs(STAGE)
pip = [sys.executable, "-m", "pip", "install", "--root", STAGE, "--ignore-installed", "--no-compile", "--no-cache-dir"]
pip += ["--no-input", "--no-warn-script-location", "--disable-pip-version-check", "--progress-bar=off"]
status = subprocess.call(pip + sys.argv[1:], stdout=sys.stderr)
if status:
    sys.exit(status)

# A run cannot write bytecode into its image, and pip's own would hold the time.
for path in list(walk(STAGE)):
    if path.endswith(".py") and "-packages/" in path:
        try:
            py_compile.compile(path, dfile=path[len(STAGE):], doraise=True, invalidation_mode=py_compile.PycInvalidationMode.CHECKED_HASH)
        except py_compile.PyCompileError:
            pass  # a template, or code for another Python

with tarfile.open(fileobj=sys.stdout.buffer, mode="w|", format=tarfile.GNU_FORMAT, bufsize=1 << 16) as tar:
    for path in replaced():
        folder, name = os.path.split(path)
        tar.addfile(tarfile.TarInfo(os.path.join(folder, ".wh." + name)))
    for path in walk(STAGE):
        entry = tarfile.TarInfo(path[len(STAGE):])
        with open(path, "rb") as file:
            info = os.fstat(file.fileno())
            entry.size, entry.mode = info.st_size, info.st_mode
            tar.addfile(entry, file)
