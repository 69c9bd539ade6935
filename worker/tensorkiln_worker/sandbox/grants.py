"""From the paths that a job is given to real files and folders, less those that are private."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path


class Grants:
    """A path that is named inside a private folder is granted: a job's own folder is one."""

    def __init__(self, named: Iterable[Path], private: Iterable[Path] = ()) -> None:
        self._private = {os.path.realpath(path) for path in private}
        self._holders = {folder for path in self._private for folder in _above(path)}
        self._granted: set[str] = set()
        self._folders: dict[str, str] = {}
        # Each symbolic link on the way to a named path, by its real place.
        self.links: dict[str, str] = {}
        for path in named:
            if os.path.exists(path):
                self._grant(self._follow(str(path.absolute())))

    @property
    def paths(self) -> list[Path]:
        """None is a link, or lies within another."""
        outermost = (path for path in self._granted if self._granted.isdisjoint(_above(path)))
        return sorted(map(Path, outermost))

    def covers(self, path: Path) -> bool:
        real = os.path.realpath(path)
        return not self._granted.isdisjoint([real, *_above(real)])

    def _follow(self, path: str) -> str:
        """Its real path."""
        folder, name = os.path.split(path)
        if folder == path:
            return "/"
        if folder not in self._folders:
            self._folders[folder] = self._follow(folder)
        place = os.path.normpath(os.path.join(self._folders[folder], name))
        if not os.path.islink(place):
            return place
        self.links[place] = os.path.realpath(place)
        return self._follow(os.path.join(self._folders[folder], os.readlink(place)))

    def _grant(self, path: str) -> None:
        if path in self._private:
            return
        if path not in self._holders:
            self._granted.add(path)
            return
        # Neither Landlock nor a mount can leave a part out, so its other parts go one by one.
        with suppress(OSError), os.scandir(path) as entries:
            for entry in entries:
                if entry.is_symlink():
                    self.links[entry.path] = os.path.realpath(entry.path)
                else:
                    self._grant(entry.path)


def _above(path: str) -> Iterator[str]:
    while path != "/":
        yield (path := path.rpartition("/")[0] or "/")
