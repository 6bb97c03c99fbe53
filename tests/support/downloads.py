"""Local stand-ins for the public sets that the manual fetches. Each is laid out as its source is."""

import shutil
import subprocess
from pathlib import Path

from support.data import picture, write_files

_VOC = """<annotation><folder>JPEGImages</folder><filename>{name}.jpg</filename>
<path>/home/pi/detection_dataset/JPEGImages/{name}.jpg</path>
<size><width>{width}</width><height>64</height><depth>3</depth></size>
<object><name>RBC</name><difficult>0</difficult>
<bndbox><xmin>20</xmin><ymin>20</ymin><xmax>45</xmax><ymax>45</ymax></bndbox></object></annotation>"""


def _flower_photos(folder):
    write_files({folder / "flower_photos/LICENSE.txt": "All images in this archive are licensed under CC BY 2.0."})
    for seed in range(14):
        kind, colour = [("roses", (200, 30, 30)), ("daisy", (220, 220, 220))][seed % 2]
        picture(folder / "flower_photos" / kind / f"{10090824183 + seed}_d02c613f10_m.jpg", colour, seed=seed)
    archive = shutil.make_archive(folder / "flower_photos", "gztar", folder, "flower_photos")
    return Path(archive).rename(folder / "flower_photos.tgz")


def _bccd(folder):
    repository, names = folder / "BCCD_Dataset.git", [f"BloodImage_{index:05}" for index in range(6)]
    for index, name in enumerate(names):
        picture(repository / f"BCCD/JPEGImages/{name}.jpg", size=(64 + index, 64), seed=index)
        write_files({repository / f"BCCD/Annotations/{name}.xml": _VOC.format(name=name, width=64 + index)})
    for split, own in {"train": names[:4], "val": names[4:5], "trainval": names[:5], "test": names[5:]}.items():
        write_files({repository / f"BCCD/ImageSets/Main/{split}.txt": "\n".join(own)})
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for arguments in (["init"], ["add", "."], ["commit", "-m", "Add the set"]):
        subprocess.run([*git, *arguments], cwd=repository, check=True, capture_output=True)
    return repository


_SOURCES = {
    "https://storage.googleapis.com/download.tensorflow.org/example_images/flower_photos.tgz": _flower_photos,
    "https://github.com/Shenggan/BCCD_Dataset.git": _bccd,
}


def run_locally(command):
    """Runs a command with a file's address in place of each web address. One with no stand-in is a KeyError."""
    folder = Path("sources").absolute()
    subprocess.run([_SOURCES[word](folder).as_uri() if "://" in word else word for word in command], check=True)
