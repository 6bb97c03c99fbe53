"""Tells the format of the data at a path. A reader takes part through a `recognises(listing)` in its module."""

from collections.abc import Callable
from importlib import import_module
from pathlib import Path

from runner.config.catalog import ENTRIES, Entry
from runner.data.listing import Listing, contents, listing_once, name_in
from runner.data.splits import Source
from runner.data.stores import DiskStore
from runner.errors import Problem, UserError, some
from runner.formats import folders
from runner.formats.archives import lone_archive, unpacked
from runner.formats.foreign_formats import foreign_labels
from runner.formats.masks import masks_among, segmentation_refusal
from runner.formats.shards.webdataset import is_shard
from runner.formats.split_finding import refuse_unread_training_images, split_named_in
from runner.formats.tables import label_table
from runner.formats.tables.table_finding import TABLES
from runner.terminal import command

_Read = Callable[[Entry, Path], Source]  # It runs a reader on a path.

_RECIPES = {"class": ("classification", "probe"), "objects": ("detection", "detect")}
_MANY_FOLDERS = 10


def packed_set(root: Path) -> Path | None:
    """Returns the archive that holds the whole set, if there is one. Shards are read where they are."""
    archive = lone_archive(root)
    return None if archive and archive.suffix.lower() != ".zip" and is_shard(archive) else archive


def opened(root: Path) -> Path:
    """Returns the data itself, or the folder into which its archive is unpacked."""
    if not (archive := packed_set(root)):
        return root
    folder = unpacked(archive)
    while len((inside := contents(folder)).names) == len(inside.folders) == 1:  # The folder only wraps the set.
        if split_named_in(inside.names[0]) and "_" not in inside.names[0]:
            break
        folder = folder / inside.names[0]
    return folder


@listing_once()
def formats_at(root: Path) -> list[Entry]:
    """Returns the readers that recognise the data. A file that cannot be opened is refused only if none does."""
    listing, found, refusal = Listing(root), [], None
    for entry in filter(lambda entry: entry.format, ENTRIES.values()):
        try:
            if _recognises(entry, listing):
                found.append(entry)
        except UserError as error:
            refusal = error
    if refusal and not found:
        raise refusal
    return found


def read_as_found(typed: str, entry: Entry, read: _Read, may_hand_on: bool) -> Source:
    """Reads the data at the path that the user has `typed`, with that entry's reader or the one that fits.

    The entry's reader keeps what it makes sense of, whatever else lies there. It `may_hand_on` the rest.
    """
    listing = Listing(opened(Path(typed)))
    own: Source | UserError
    try:
        own = read(entry, listing.root)
    except UserError as error:
        own = error
    if listing.root.exists() and (isinstance(own, UserError) or _is_doubtful(own, entry)):
        found = formats_at(listing.root) if may_hand_on or not _recognises(entry, listing) else [entry]
        if not found and entry.file == "image_folder" and type(own) is UserError:
            raise own  # The folders are classes, and this says what is wrong with them.
        if not found:
            _refuse_what_is_not_read(listing)
        if may_hand_on and (other := _other_reader(listing, typed, entry, own, found)):
            own = _handed_on(listing, other, read)
            own.problems.insert(0, Problem("info", f"Read {typed} as {other.format} (data={other.file})."))
    if isinstance(own, UserError):
        raise own
    if own.format == "image_folder" and (foreign := foreign_labels(listing, listing.standalone(".xml", ".json"))):
        own.problems.append(Problem("warning", f"The classes are the folders. {foreign}"))
    if list(own.splits) == ["train"] and isinstance(store := own.splits["train"].store, DiskStore):
        files = (store.file(index) for index in range(len(store)))
        refuse_unread_training_images(listing, (name_in(listing.folder, file) for file in files))
    return own


def refuse_rival_table(typed: str, by_folder: Source, read: _Read) -> None:
    """Refuses many folders as classes if a table sorts all their images into a few, since they may then be clips."""
    folders, listing = by_folder.splits["train"].classes, Listing(opened(Path(typed)))
    if len(folders) < _MANY_FOLDERS or not label_table.recognises(listing):
        return
    try:
        by_table = read(_table_reader(), listing.root)
    except UserError:
        return
    classes = next(iter(by_table.splits.values())).classes
    listed, sorted_in = (sum(map(len, source.splits.values())) for source in (by_table, by_folder))
    if listed >= 0.9 * sorted_in and 2 <= len(classes) <= len(folders) / 3 and not set(classes) & set(folders):
        raise UserError(
            f"The classes of {typed} could be its {len(folders):,} folders ({some(folders, 3)}) or the labels in "
            f"{by_table.label_files[0]} ({some(classes, 3)}). Add data=csv for the table, or data.labels=single for "
            "the folders."
        )


def _handed_on(listing: Listing, reader: Entry, read: _Read) -> Source:
    try:
        return read(reader, listing.root)
    except UserError as error:  # A few stray files may be all that this reader has recognised.
        if foreign := foreign_labels(listing):
            raise UserError(f"{error}\n{foreign}") from error
        raise


def _refuse_what_is_not_read(listing: Listing) -> None:
    if foreign := foreign_labels(listing):
        raise UserError(foreign)
    if masks := masks_among(listing.folder, listing.images, most=20):
        raise segmentation_refusal(listing.folder / masks[0])


def _table_reader() -> Entry:
    return next(entry for entry in ENTRIES.values() if entry.file == "csv")


def _recognises(entry: Entry, listing: Listing) -> bool:
    return import_module(entry.home.rpartition(".")[0]).recognises(listing)


def _is_doubtful(source: Source, entry: Entry) -> bool:
    """Returns whether the reader has found no labels, or folders that are probably no classes."""
    if not any(counts["annotations"] for counts in source.counts.values()):
        return True
    classes = next(iter(source.splits.values())).classes
    if not entry.is_general or entry.labels != "class":
        return False
    return len(classes) < 2 or not any(map(folders.could_be_a_class, classes)) or folders.are_a_series(classes)


def _other_reader(
    listing: Listing, typed: str, entry: Entry, own: Source | UserError, found: list[Entry]
) -> Entry | None:
    """Returns the one other reader that fits, or None if the entry's `own` answer stands."""
    fitting = [one for one in found if one.labels == entry.labels]
    fitting = [one for one in fitting if not one.is_general] or fitting
    if len(fitting) > 1:
        choices = "".join(f"\n  data={one.file}  for {one.format}" for one in fitting)
        raise UserError(f"{typed} holds labels in several formats. Choose one:{choices}")
    if fitting:
        return None if fitting[0] is entry else fitting[0]
    if isinstance(own, Source) and own.splits and folders.are_a_series(next(iter(own.splits.values())).classes):
        return None  # With no table that says otherwise, they are the classes.
    if found:
        if found[0].is_general and found[0].labels == "class":
            _refuse_what_is_not_read(listing)
        task, recipe = _RECIPES[str(found[0].labels)]
        fits = command(f"experiment={recipe}", f"data.root={typed}")
        raise UserError(f"{typed} holds {found[0].format}, for {task}. This command fits it:\n  {fits}")
    if isinstance(own, folders.NoClassFolders) and listing.standalone(*TABLES):
        return _table_reader()  # It will say what the table lacks.
    return None
