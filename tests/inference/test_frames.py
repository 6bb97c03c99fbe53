import csv
import multiprocessing
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, TiffImagePlugin

import runner
from runner import extras
from runner.data.frames import has_frames, read_frames
from runner.data.images import read_image
from runner.formats.boxes.yolo import yolo
from support import cli, refused, trained
from support.painted import PaintFinder, finder, painted, save_painted, video  # noqa: F401

pytestmark = pytest.mark.quick


def moving(count):
    """Returns frames whose box lies two pixels further right in each."""
    return [painted({"ellipse": [2 * index % 70, 10, 20, 30]}) for index in range(count)]


def stack(path, frames, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    first, *others = map(Image.fromarray, frames)
    first.save(path, save_all=True, append_images=others, **options)
    return path


def lefts(results):
    return [round(max(one["detections"], key=lambda found: found["score"])["bbox"][0]) for one in results]


def test_a_video_gives_each_frame_with_its_number_and_time(finder, monkeypatch):  # noqa: F811
    monkeypatch.setattr("runner.inference.answers._FRAMES_AT_ONCE", 2)
    clip = video("12:30.mkv", moving(7), times=[5, 6, 7, 10, 11, 12, 20])
    results = cli("predict", finder(), clip, "--json").json
    assert [(one["file"], one["frame"]) for one in results] == [(clip, frame) for frame in range(7)]
    assert [one["time"] for one in results] == [0, 0.1, 0.2, 0.5, 0.6, 0.7, 1.5] and lefts(results) == [
        *range(0, 14, 2)
    ]
    for _ in range(2):
        some = cli("predict", finder(), clip, "--every", 3, "--json", "--out", "a.csv", "--draw", "drawn").json
    assert some == results[::3] and Path("a.csv").read_text().startswith("file,frame,time,label")
    assert sorted(os.listdir("drawn")) == [f"12_30@00000{frame}.predicted.jpg" for frame in (0, 3, 6)]


@pytest.mark.parametrize("turn", [(90, False), (-90, False), (180, False), (0, True), (90, True)])
def test_a_video_is_turned_as_a_player_shows_it(turn):
    (stored,) = frames = [painted({"ellipse": [4, 10, 20, 30]})]
    (frame,) = read_frames(Path(video("a.mp4", frames, turn=turn)))
    shown = np.rot90(stored, turn[0] // 90)[:, :: -1 if turn[1] else 1]
    assert np.abs(read_image(frame.image).permute(1, 2, 0).numpy() - shown.astype(int)).mean() < 2


def test_frames_are_decoded_only_as_they_are_needed(finder, monkeypatch):  # noqa: F811
    monkeypatch.setattr("runner.inference.answers._BYTES_AT_ONCE", 3 * 96 * 64 * 3)
    waiting, read, model = [0], read_frames, (run := runner.load(finder())).model

    def counted(*arguments):
        for frame in read(*arguments):
            waiting.append(waiting[-1] + 1)
            yield frame

    monkeypatch.setattr("runner.inference.answers.read_frames", counted)
    model.register_forward_hook(lambda *_: waiting.append(waiting[-1] - 1))
    assert len(run.predict(video("a.mp4", moving(20)))) == 20 and max(waiting) == 3


def test_a_folder_gives_all_its_frames_in_natural_order(finder):  # noqa: F811
    names = ["clip2/frame1.png", "clip2/frame2.png", "clip2/frame10.png", "clip10/frame1.png"]
    for name in names:
        save_painted(f"new/{name}", {"ellipse": [1, 1, 9, 9]})
    stack("new/x.gif", moving(3), duration=[100, 250, 50]), stack("new/y.tif", moving(2)), video("new/z.MOV", moving(2))
    stack("new/zz.webp", moving(2), duration=40, lossless=True)
    results = cli("predict", finder(), "new", "--json", "--out", "a.csv").json
    assert [one["file"] for one in results[:4]] == [f"new/{name}" for name in names] and "frame" not in results[0]
    assert [one["time"] for one in results[4:]] == [0, 0.1, 0.35, None, None, 0, 0.1, 0, 0.04]
    assert lefts(results[4:]) == [0, 2, 4, 0, 2, 0, 2, 0, 2]
    assert [row["frame"] for row in csv.DictReader(Path("a.csv").read_text().splitlines())][3:6] == ["", "0", "1"]


def test_previews_are_no_frames_and_deep_frames_keep_their_values():
    image = Image.fromarray(moving(1)[0])
    with TiffImagePlugin.AppendingTiffWriter("pyramid.tif", True) as file:
        for page, kind in [(image, 0), (image.reduce(2), 1)]:
            page.save(file, "TIFF", tiffinfo={254: kind})
            file.newFrame()
    assert not has_frames(Path("pyramid.tif")) and not has_frames(Path(stack("phone.jpg", moving(2), format="MPO")))
    deep = [np.full((16, 16), value, np.uint16) for value in (1000, 3000)]
    for file in (stack("deep.tif", deep), video("deep.mkv", deep, "ffv1", pixel_format="gray16le")):
        frames = read_frames(Path(file), levels=(0, 5100))
        assert [int(read_image(frame.image, levels=(0, 5100)).max()) for frame in frames] == [50, 150]
    turned = read_frames(Path(stack("turned.tif", moving(2), tiffinfo={274: 6})))
    for frame, stored in zip(turned, moving(2), strict=True):
        assert np.array_equal(read_image(frame.image).permute(1, 2, 0), np.rot90(stored, -1))


def test_frames_become_labelled_images(finder):  # noqa: F811
    video("new/clip.mp4", moving(5)), stack("new/pages.tif", moving(3))
    for out in ("set", "set", "new", "new"):
        cli("predict", finder(), "new", "--every", 2, "--format", "yolo", "--out", out)
        truth = yolo(out, None, "bbox").splits["train"].annotations
        first_page = "pages_000000.png" if out == "set" else "pages.tif"
        names = ["clip_000000.jpg", "clip_000002.jpg", "clip_000004.jpg", first_page, "pages_000002.png"]
        assert [Path(name).name for name in truth.files] == names and truth.boxes[:, 0].round().tolist() == [
            0,
            4,
            8,
            0,
            4,
        ]
        assert len(Path(out, "unsure.csv").read_text().splitlines()) == 6


def test_damaged_files_are_named_and_the_frames_before_the_damage_are_kept(finder):  # noqa: F811
    noise = list(np.random.RandomState(0).randint(0, 255, (8, 64, 96, 3), np.uint8))
    for name in (video("cut.mp4", noise, movflags="faststart"), stack("cut.gif", noise), stack("cut.tif", noise)):
        content = Path(name).read_bytes()
        Path(name).write_bytes(content[: len(content) * 2 // 3])
        result = cli("predict", finder(), name, "--skip-unreadable", "--json")
        assert 0 < len(result.json) < 8 and name in result.err
    assert "a.partial.csv" in refused("predict", finder(), "cut.gif", "--out", "a.csv")
    video("other.mp4", moving(1))
    for text in ("", "no video", "ffconcat version 1.0\nfile other.mp4\n"):
        Path("bad.mp4").write_text(text)
        assert "bad.mp4" in refused("predict", finder(), "bad.mp4")


def test_without_the_extra_a_video_is_refused_and_images_are_not(monkeypatch):
    run = trained().path
    monkeypatch.setattr(extras, "is_installed", lambda module: module != "av")
    assert "[video]" in refused("predict", run, video("new/a.mp4", moving(1))) + refused("predict", run, "new")
    save_painted("new/b.png", {})
    result = cli("predict", run, "new", "--json")
    assert len(result.json) == 1 and "[video]" in result.err


def test_another_image_size_is_applied(finder):  # noqa: F811
    file, shapes = save_painted("a.png", {"ellipse": [10, 20, 30, 40]}), []
    run = finder()
    with pytest.MonkeyPatch.context() as patch:
        objects = PaintFinder.objects
        patch.setattr(PaintFinder, "objects", lambda self, image: shapes.append(image.shape) or objects(self, image))
        results = cli("predict", run, file, "data.image_size=128", "--json").json
        assert results == runner.load(run).predict(file, "data.image_size=128")
    assert shapes == [(3, 128, 192)] * 2 and results[0]["detections"][0]["bbox"] == pytest.approx(
        [10, 20, 30, 40], abs=1
    )
    assert "data.image_size" in refused("predict", run, file, "data.image_sise=128")


def test_a_worker_can_be_forked_after_another_thread_has_read_a_video():
    clip, worker = Path(video("clip.mp4", moving(2))), multiprocessing.get_context("fork").Process(target=int)
    with ThreadPoolExecutor(1) as thread:
        assert len(thread.submit(list, read_frames(clip)).result()) == 2
        worker.start()
    worker.join(10)
    worker.kill()
    assert worker.exitcode == 0
