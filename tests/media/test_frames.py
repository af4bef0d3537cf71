import shutil
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

from treadle import InputError
from treadle.media import frames, images
from treadle.media.video import write_video

SHAPE = (3, 16, 24)
RAMP = np.linspace(0, 100, 48).astype(np.uint8)
PIXELS = np.stack([np.broadcast_to(RAMP + 10 * index, (3, 32, 48)) for index in range(12)])


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TREADLE_CACHE", str(tmp_path / "cache"))


def write_folder(folder, name="{}.png".format):
    Path(folder).mkdir(parents=True)
    for index, frame in enumerate(PIXELS):
        Image.fromarray(frame.transpose(1, 2, 0)).save(Path(folder, name(index)))


def read(path, shape=SHAPE, only=None):
    (footage,) = frames.find_footage(Path(path), [])
    return np.stack([frame.pixels for frame in frames.read_frames(footage, shape, only)])


def assert_alike(first, second):
    assert first.shape == second.shape and abs(first.astype(int) - second).max() <= 6


def remux(source, target, rotation=0, **options):
    with av.open(source) as old, av.open(target, "w", options=options) as new:
        stream = new.add_stream_from_template(old.streams.video[0])
        if rotation:
            stream.set_display_rotation(rotation)
        for packet in old.demux():
            if packet.size:
                packet.stream = stream
                new.mux(packet)


@pytest.mark.parametrize(
    "name", ["{}.png".format, "cam2_{:04}_v1.PNG".format, lambda i: f"frame ({i + 1}).bmp", lambda i: f"{5 * i}.png"]
)
def test_frames_sort_by_number(name):
    write_folder("clip", name)
    Path("clip/._0.png").touch()
    assert (read("clip", PIXELS.shape[1:]) == PIXELS).all()


def test_videos_are_found_at_any_depth_in_the_order_of_their_numbers():
    write_folder("all/10")
    write_folder("all/2/inner")
    write_video(Path("all/3 at 12:30.MP4"), PIXELS)
    Path("all/10/Thumbs.db").touch()
    Path("all/2/loop").symlink_to("..")
    notes = []
    assert [each.name for each in frames.find_footage(Path("all"), notes)] == ["inner", "3 at 12:30", "10"]
    assert "Thumbs.db" in notes[0]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda: Path("clip/7.png").unlink(), "lacks frame 7, between 6.png and 8.png"),
        (lambda: shutil.copy("clip/7.png", "clip/007.png"), "both frame 7"),
        (lambda: shutil.copy("clip/7.png", "clip/cover.png"), "cover.png has no frame number"),
        (lambda: Path("clip/7.png").write_bytes(b"oops"), "7.png cannot be read"),
        (lambda: write_folder("clip/more"), "both pictures"),
        (lambda: shutil.rmtree("clip") or Path("clip").mkdir(), "holds no footage"),
        (lambda: Path("clip").rename("clips"), "Did you mean 'clips'"),
    ],
)
def test_a_bad_folder_is_named(spoil, message):
    write_folder("clip")
    spoil()
    with pytest.raises(InputError, match=message):
        frames.cached_frames(frames.find_footage(Path("clip"), []), SHAPE)


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "avi", "ts"])
def test_a_video_file_gives_what_its_frames_give(suffix):
    write_folder("clip")
    write_video(Path(f"a:b.{suffix}"), PIXELS, rate=10)
    assert_alike(read(f"a:b.{suffix}"), read("clip"))
    assert (read(f"a:b.{suffix}", only={7, 0}) == read(f"a:b.{suffix}")[[0, 7]]).all()
    (footage,) = frames.find_footage(Path(f"a:b.{suffix}"), [])
    assert (frames.frame_rate(footage), frames.native_size(footage)) == (10, (32, 48))
    assert [frame.seconds for frame in frames.read_frames(footage, SHAPE)] == pytest.approx(np.arange(12) / 10)


def test_a_phones_video_is_turned_upright():
    write_video(Path("flat.mp4"), PIXELS)
    remux("flat.mp4", "turned.mp4", rotation=90)
    assert_alike(read("turned.mp4", (3, 48, 32)), np.rot90(PIXELS, 1, (2, 3)))


def test_a_video_that_is_cut_short_or_is_none_is_named():
    write_video(Path("whole.mp4"), PIXELS)
    remux("whole.mp4", "indexed.mp4", movflags="faststart")
    with av.open("indexed.mp4") as container:
        border = [packet.pos for packet in container.demux()][8]
    contents = {
        "between.mp4": Path("indexed.mp4").read_bytes()[:border],
        "within.mp4": Path("indexed.mp4").read_bytes()[: border + 9],
        "no_index.mp4": Path("whole.mp4").read_bytes()[:border],
        "empty.mp4": b"",
        "playlist.mp4": b"ffconcat version 1.0\nfile whole.mp4\n",
    }
    for name, content in contents.items():
        Path(name).write_bytes(content)
        with pytest.raises(InputError, match=name):
            read(name)


def test_the_cache_decodes_once_and_notices_an_edit(monkeypatch):
    write_folder("all/1")
    write_video(Path("all/2.mp4"), PIXELS[:9])
    found = frames.find_footage(Path("all"), [])
    first = frames.cached_frames(found, SHAPE)
    assert (first[0] == read("all/1")).all() and (first[1] == read("all/2.mp4")).all()
    with monkeypatch.context() as patch:
        patch.delattr(images, "read_files")
        assert frames.cached_frames(found, SHAPE).lengths.tolist() == [12, 9]
    Image.new("RGB", (5, 5)).save("all/1/3.png")
    edited = frames.cached_frames(found, SHAPE)
    assert edited.fingerprint != first.fingerprint and not edited[0][3].any()


def test_a_title_in_another_encoding_does_no_harm():
    write_video(path := Path("a.mp4"), np.zeros((3, 1, 16, 16), np.uint8))
    assert b"Lavf" in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(b"Lavf", "Café".encode("latin-1")))
    assert len(list(frames.read_frames(frames.Footage(path, [path]), (1, 8, 8)))) == 3
