"""A real Chromium, and a `par serve` on loopback for it to visit."""

import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

PAR = Path(sys.executable).with_name("par")
OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
]


@contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    program = shutil.which("chromium")
    assert program, "Chromium is not on PATH. scripts/test --all installs it."
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=program, args=OFFLINE) as browser:
        yield browser


@contextmanager
def served(folder, command=(PAR, "serve", "--port", "0")):
    """Gives the URL that ends the command's first line."""
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server.stdout.readline().split()[-1].rstrip("/")
        finally:
            server.kill()
