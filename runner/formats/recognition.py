"""Tells the format of the data at a path. A reader takes part through a `recognises(listing)` in its module."""

from collections.abc import Callable
from importlib import import_module
from pathlib import Path

from runner.config.catalog import entries, task_for
from runner.config.entries import Reader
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

_Read = Callable[[Reader, Path], Source]  # It runs a reader on a path.

_READERS = {reader.file: reader for reader in entries(Reader) if reader.format}
_FOLDERS, _TABLE = _READERS["image_folder"], _READERS["csv"]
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
def formats_at(root: Path) -> list[Reader]:
    """Returns the readers that recognise the data. A file that cannot be opened is refused only if none does."""
    listing, found, refusal = Listing(root), [], None
    for reader in _READERS.values():
        try:
            if _recognises(reader, listing):
                found.append(reader)
        except UserError as error:
            refusal = error
    if refusal and not found:
        raise refusal
    return found


def read_as_found(typed: str, reader: Reader, read: _Read, may_hand_on: bool) -> Source:
    """Reads the data at the path that the user has `typed`, with that reader or the one that fits.

    The reader keeps what it makes sense of, whatever else lies there. It `may_hand_on` the rest.
    """
    listing = Listing(opened(Path(typed)))
    own = _attempt(read, reader, listing)
    if listing.root.exists() and _is_doubtful(own, reader):
        found = formats_at(listing.root) if may_hand_on or not _recognises(reader, listing) else [reader]
        if not found and reader is _FOLDERS and type(own) is UserError:
            raise own  # The folders are classes, and this says what is wrong with them.
        if not found:
            _refuse_what_is_not_read(listing)
        if may_hand_on and (other := _other_reader(listing, typed, reader, own, found)):
            own = _attempt(read, other, listing)
            if isinstance(own, Source):
                own.problems.insert(0, Problem("info", f"Read {typed} as {other.format} (data={other.file})."))
            elif foreign := foreign_labels(listing):  # A few stray files may be all that this reader has recognised.
                raise UserError(f"{own}\n{foreign}") from own
    if isinstance(own, UserError):
        raise own
    if own.format == _FOLDERS.file and (foreign := foreign_labels(listing, listing.standalone(".xml", ".json"))):
        own.problems.append(Problem("info", f"The classes are the folders. {foreign}"))
    if list(own.splits) == ["train"] and isinstance(store := own.splits["train"].store, DiskStore):
        files = (store.file(index) for index in range(len(store)))
        refuse_unread_training_images(listing, (name_in(listing.folder, file) for file in files))
    return own


def refuse_rival_table(typed: str, by_folder: Source, read: _Read) -> None:
    """Refuses many folders as classes if a table sorts all their images into a few, since they may then be clips."""
    folders, listing = by_folder.splits["train"].classes, Listing(opened(Path(typed)))
    if len(folders) < _MANY_FOLDERS or not label_table.recognises(listing):
        return
    if isinstance(by_table := _attempt(read, _TABLE, listing), UserError):
        return
    classes = next(iter(by_table.splits.values())).classes
    listed, sorted_in = (sum(map(len, source.splits.values())) for source in (by_table, by_folder))
    if listed >= 0.9 * sorted_in and 2 <= len(classes) <= len(folders) / 3 and not set(classes) & set(folders):
        raise UserError(
            f"The classes of {typed} could be its {len(folders):,} folders ({some(folders, 3)}) or the labels in "
            f"{by_table.label_files[0]} ({some(classes, 3)}). Add data=csv for the table, or data.labels=single for "
            "the folders."
        )


def _attempt(read: _Read, reader: Reader, listing: Listing) -> Source | UserError:
    try:
        return read(reader, listing.root)
    except UserError as error:
        return error


def _refuse_what_is_not_read(listing: Listing) -> None:
    if foreign := foreign_labels(listing):
        raise UserError(foreign)
    if masks := masks_among(listing.folder, listing.images, most=20):
        raise segmentation_refusal(listing.folder / masks[0])


def _recognises(reader: Reader, listing: Listing) -> bool:
    return import_module(reader.home.rpartition(".")[0]).recognises(listing)


def _is_doubtful(outcome: Source | UserError, reader: Reader) -> bool:
    """Returns whether the reader has failed, or has found no labels, or folders that are probably no classes."""
    if isinstance(outcome, UserError) or not any(counts["annotations"] for counts in outcome.counts.values()):
        return True
    if reader is not _FOLDERS:
        return False
    classes = next(iter(outcome.splits.values())).classes
    return len(classes) < 2 or not any(map(folders.could_be_a_class, classes)) or folders.are_a_series(classes)


def _other_reader(
    listing: Listing, typed: str, reader: Reader, own: Source | UserError, found: list[Reader]
) -> Reader | None:
    """Returns the one other reader that fits, or None if the reader's `own` answer stands."""
    fitting = [one for one in found if task_for(one) is task_for(reader)]
    fitting = [one for one in fitting if not one.is_general] or fitting
    if len(fitting) > 1:
        choices = "".join(f"\n  data={one.file}  for {one.format}" for one in fitting)
        raise UserError(f"{typed} holds labels in several formats. Choose one:{choices}")
    if fitting:
        return None if fitting[0] is reader else fitting[0]
    if isinstance(own, Source) and own.splits and folders.are_a_series(next(iter(own.splits.values())).classes):
        return None  # With no table that says otherwise, they are the classes.
    if found:
        if found[0] is _FOLDERS:
            _refuse_what_is_not_read(listing)
        task = task_for(found[0])
        fits = command(f"experiment={task.recipe}", f"data.root={typed}")
        raise UserError(f"{typed} holds {found[0].format}, for {task.file}. This command fits it:\n  {fits}")
    if isinstance(own, folders.NoClassFolders) and listing.standalone(*TABLES):
        return _TABLE  # It will say what the table lacks.
    return None
