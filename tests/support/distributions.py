"""Real distributions in a temporary folder: a *.dist-info with entry points, beside its modules.

    with Distributions(tmp_path / "site", monkeypatch) as site:
        site.install("acme", {"par_host.plugins": {"greeter": "acme:greeter"}}, {"acme": SOURCE})

They are found by this process and, through PYTHONPATH, by its children.
"""

import importlib
import os
import sys
from textwrap import dedent


class Distributions:
    def __init__(self, folder, monkeypatch):
        self.folder = folder
        self._modules = set()
        folder.mkdir(parents=True, exist_ok=True)
        monkeypatch.syspath_prepend(folder)
        monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)

    def install(self, name, entry_points, modules=None, version="1.0"):
        """`entry_points` is {group: {name: target}} and `modules` {name: source}. Returns the dist-info folder."""
        info = self.folder / f"{name.replace('-', '_')}-{version}.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
        lines = []
        for group, points in entry_points.items():
            lines += [f"[{group}]", *(f"{point} = {target}" for point, target in points.items()), ""]
        (info / "entry_points.txt").write_text("\n".join(lines))
        for module, source in (modules or {}).items():
            (self.folder / f"{module}.py").write_text(dedent(source), encoding="utf-8")
            self._modules.add(module)
        # Listings are cached by the folder's time, which may not have moved since the last one.
        later = self.folder.stat().st_mtime + len(list(self.folder.iterdir()))
        os.utime(self.folder, (later, later))
        importlib.invalidate_caches()
        return info

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for module in self._modules:
            sys.modules.pop(module, None)
