"""Finds the tables of a data set, and the images that their rows name."""

import os
import re
from collections.abc import Callable
from pathlib import Path

from runner.data.listing import Listing, folder_of, name_in, stem_of
from runner.errors import UserError
from runner.formats.finder import Finder
from runner.formats.foreign_formats import foreign_format_of
from runner.formats.split_finding import is_split_file, split_named_in, split_of, with_siblings
from runner.formats.tables.columns import box_columns

TABLES = (".csv", ".tsv", ".jsonl")
# This is the header of `predict`'s ranking. With a further column, someone has made a table of labels of it.
_RANKING = re.compile(rb"\W*rank\W+file\W+uncertainty([^\w\n]+(frame|time|status))*[^\w\n]*\n")


def tables_in(listing: Listing, fits: Callable[[Path], bool], endings: tuple[str, ...] = TABLES) -> list[str]:
    """Returns the tables that `fit`, and any others that are plainly meant to be of the same set."""
    names = [name for name in listing.standalone(*endings) if not _RANKING.match(listing.start_of(name, 100))]
    own = [
        name for name in names if not foreign_format_of(name, listing.start_of(name)) and fits(listing.folder / name)
    ]
    # Kaggle's sample submission has the columns of a table of labels, and a guess in each row.
    own = [name for name in own if "submission" not in stem_of(name).lower() or listing.root.is_file()]
    folders = set(map(folder_of, own))
    beside = [name for name in names if is_split_file(name) and folder_of(name) in folders]
    return with_siblings([*own, *beside] if endings == TABLES else own, names)


def holds_boxes(file: Path) -> bool:
    start = Listing(file).start_of(file.name)
    if file.suffix.lower() == ".jsonl":
        return b'"bbox' in start
    return any(box_columns(re.split(r"[,;\t|]", line)) for line in start.decode(errors="ignore").splitlines()[:30])


class TableImages:
    """Finds the images of a set's tables: in `images` if that is given, or else near the table."""

    def __init__(self, listing: Listing, images: str | None) -> None:
        if images and not Path(images).is_dir():
            raise UserError(f"data.images={images} is not a folder.")
        self._top, self._is_given = Path(images) if images else listing.folder, bool(images)
        self._finders: dict[str, Finder] = {}

    def owns_folder(self, table: str) -> bool:
        """Returns whether the table lies in a split's folder, and so describes only the images there."""
        return not self._is_given and bool(split_of(table))

    def split_of(self, image: str) -> str | None:
        """Returns the split that an image's folder names. The folders above the set do not count."""
        if os.path.isabs(image):
            image = name_in(self._top.absolute(), Path(image))
        return None if os.path.isabs(image) else split_of(image)

    def find(self, table: str, written: str, split: str | None) -> tuple[Path, str | None]:
        """Returns a folder, and the image's name in it or None."""
        home = "" if self._is_given else folder_of(table)
        folders = [home]
        # The search goes up from the table, but never out of a split's folder.
        while folders[-1] and split_named_in(folders[-1].rpartition("/")[2]) is None:
            folders.append(folder_of(folders[-1]))
        for folder in folders:
            if folder not in self._finders:
                self._finders[folder] = Finder(self._top / folder)
            if found := self._finders[folder].find(written, split):
                return self._finders[folder].root, found
        return self._finders[folders[-1]].root, None
