"""Temporary folders that do not outlive the process, however it ends."""

from __future__ import annotations

import atexit
import contextlib
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    """A folder for engines that insist on file names. Files that are open or mapped outlive it."""
    with contextlib.ExitStack() as stack:
        folder = tempfile.mkdtemp(prefix="asyncinfer-")
        # The shell waits for its input to close, which even a kill of this process does.
        with contextlib.suppress(FileNotFoundError):
            janitor = subprocess.Popen(
                ["/bin/sh", "-c", 'read _ || rm -rf -- "$0"', folder],
                stdin=subprocess.PIPE,
                start_new_session=True,
            )
            stack.callback(janitor.communicate, b"\n")
        stack.callback(_remove, folder)
        yield Path(folder)


def _remove(folder: str) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    if os.path.exists(folder):  # Windows keeps a file's name for as long as it is in use
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
