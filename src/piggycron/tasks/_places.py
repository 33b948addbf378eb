"""Which folders may be swept, and which may be a trash."""

from __future__ import annotations

import inspect
import os
import sys

from .._store import DATABASE_FILE
from .._system.testruns import outwards
from ._disk import home_folders


def check_directory(root: str) -> None:
    real = os.path.realpath(root)
    precious = {
        "the whole file system": [os.path.splitdrive(real)[0] + os.sep],
        "the home folder": home_folders(),
        "this Python or its virtual environment": [sys.prefix, sys.base_prefix],
        "the running app's code": code_folders(root, real),
    }
    for what, paths in precious.items():
        if holds(real, *paths):
            raise ValueError(f"directory={root!r} holds {what}; name the uploads folder itself")
    if os.path.lexists(os.path.join(real, DATABASE_FILE)):
        raise ValueError(f"directory={root!r} is a piggycron store; keep the store elsewhere")


def check_trash(trash: str, root: str) -> None:
    if holds(root, trash):
        raise ValueError(
            f"trash={trash!r} is inside the swept folder, which the web server may publish; "
            "put it outside"
        )
    if holds(trash, root):
        raise ValueError(f"trash={trash!r} holds the swept folder; give it a folder of its own")
    nearest = os.path.realpath(trash)
    while not os.path.exists(nearest) and nearest != os.path.dirname(nearest):
        nearest = os.path.dirname(nearest)
    if os.path.isfile(nearest):
        raise ValueError(f"trash={trash!r} must be a folder, but {nearest!r} is a file")
    if os.path.isdir(root) and not (os.path.exists(nearest) and _share_a_disk(nearest, root)):
        raise ValueError(
            f"trash={trash!r} is on another file system than the swept folder, so files cannot "
            "be moved there; put it on the same one"
        )


def _share_a_disk(one: str, other: str) -> bool:
    return os.stat(one).st_dev == os.stat(other).st_dev


def holds(folder: str, *paths: str) -> bool:
    inside = _resolved(folder)
    return any(_resolved(path).startswith(inside) for path in paths)


def _resolved(path: str) -> str:
    return os.path.normcase(os.path.realpath(path)).rstrip(os.sep) + os.sep


def code_folders(*roots: str) -> set[str]:
    # Servers load a site's first file in ways that leave it out of sys.modules.
    files = [frame.f_globals.get("__file__") for frame in outwards(inspect.currentframe())]
    for module in list(sys.modules.values()):
        if type(module) is type(sys):
            files.append(module.__dict__.get("__file__"))
    # Resolving the folder of each installed module is slow, and those hold no links to the root.
    installed = (sys.prefix + os.sep, sys.base_prefix + os.sep + "lib", "<")
    return {
        os.path.dirname(os.path.abspath(file))
        for file in files
        if isinstance(file, str) and (file.startswith(roots) or not file.startswith(installed))
    }
