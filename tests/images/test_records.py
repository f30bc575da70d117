"""Records and image files as people write them give the processor's own examples, or an error with their place."""

import base64
import io
import json
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import datasets
import numpy as np
import pytest
import reference
import seeing
import tiny
from PIL import Image, ImageOps

from hf_pack import load_examples
from hf_pack.data.images import holds_images
from hf_pack.data.images.files import as_shown
from hf_pack.data.shapes import Columns
from hf_pack.scripts import held_out

FIRST, SECOND = seeing.image(0), seeing.image(1, (16, 32))
PLAIN = {"images": [FIRST], "question": "<image>What is it?", "answer": "A tide."}
REPLY = {"role": "assistant", "content": "A tide."}


def encoded(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def read(data, family="llava", reader=None, **options):
    given = {"processing_class": reader or seeing.processor(family)}
    return list(reference.trainer(seeing.model(family), data, given=given, **options).get_train_dataloader().source)


def written(path, records):
    path.write_text("\n".join(map(json.dumps, records)))
    return path


def assert_is(example, record, family="llava"):
    wanted, (sequence,) = seeing.processed(seeing.processor(family), record), example.sequences.values()
    assert sequence.input_ids.tolist() == wanted["input_ids"][0].tolist()
    assert sequence.labels.tolist() == wanted["labels"][0].tolist()
    pixels = [picture.pixels()["pixel_values"].flatten().tolist() for picture in sequence.pictures]
    assert sum(pixels, []) == (wanted["pixel_values"].flatten().tolist() if record["images"] else [])


def asking(*parts):
    return [{"role": "user", "content": [*parts, {"type": "text", "text": "What is it?"}]}, REPLY]


def test_every_way_to_write_an_image_gives_the_same_example(tmp_path):
    FIRST.save(path := tmp_path / "a.png")
    data = encoded(FIRST)
    uri = f"data:image/png;base64,{base64.b64encode(data).decode()}"
    turns = [{"from": "human", "value": "<image>What is it?"}, {"from": "gpt", "value": "A tide."}]
    values = (FIRST, path, str(path), path.as_uri(), data, {"bytes": data, "path": "b.png"}, uri, np.array(FIRST))
    records = [{"image": value, "question": "What is it?", "answer": "A tide."} for value in values] + [
        {"images": [FIRST], "messages": asking({"type": "image"})},
        {"images": [FIRST], "messages": asking()},
        {"images": [FIRST], "prompt": asking({"type": "image", "text": None})[:1], "completion": [REPLY]},
        {"images": str([str(path)]), "conversations": turns},
        {"Image Path": str(path), "conversations": json.dumps(turns)},
        {"messages": asking({"type": "image", "image": FIRST})},
        {"messages": [{"role": "user", "content": "What is it?", "images": [str(path)]}, REPLY]},
        {"image_path": "moved.png", "image": FIRST, "file_name": "a.png", "conversations": turns},
        {"messages": asking({"type": "image_url", "image_url": {"url": uri}})},
    ]
    for record in records:
        assert_is(*read([record]), PLAIN)
    assert_is(
        *read([{"chart": str(path), "question": "What is it?", "answer": "A tide."}], image_column="chart"), PLAIN
    )


@pytest.mark.parametrize("kind", ["list", "arrow", "stream", "parquet", "file"])
def test_text_alone_and_several_images_mix_in_any_dataset(kind, tmp_path):
    wanted = [
        PLAIN | {"images": [], "question": "Nothing?"},
        PLAIN,
        PLAIN | {"images": [SECOND, FIRST], "question": "<image>?<image>"},
    ]
    data = wanted
    if kind == "file":
        (tmp_path / "images").mkdir()
        FIRST.save(tmp_path / "images" / "a.png"), SECOND.save(tmp_path / "images" / "b.png")
        paths = [None, ["images/a.png"], ["images\\b.png", "images/a.png"]]
        data = load_examples(
            written(tmp_path / "a.jsonl", [one | {"images": at} for one, at in zip(wanted, paths, strict=True)])
        )
    elif kind != "list":
        data = datasets.Dataset.from_list(wanted).cast_column("images", datasets.List(datasets.Image()))
        data.to_parquet(tmp_path / "a.parquet")
        data = {"arrow": data, "stream": data.to_iterable_dataset(), "parquet": load_examples(tmp_path / "a.parquet")}[
            kind
        ]
    for example, record in zip(read(data, max_steps=1), wanted, strict=True):
        assert_is(example, record)


def test_an_image_inside_a_later_message_is_found_beside_its_file(tmp_path):
    FIRST.save(tmp_path / "a.png")
    records = [{"messages": asking()}] * 3 + [{"messages": asking({"type": "image", "path": "a.png"})}]
    assert_is(read(load_examples(written(tmp_path / "a.jsonl", records)))[-1], PLAIN)


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
def test_each_separate_turn_has_the_images_before_it(family):
    turns = seeing.messages(PLAIN) + seeing.messages(PLAIN | {"question": "And <image>?"})
    reader = seeing.processor(family)  # which shows an earlier reply without its first word
    reader.chat_template = reader.chat_template.replace(
        "{{ message.content }}", "{{ message.content if loop.last else message.content.removeprefix('A ') }}"
    )
    (example,) = read([{"images": [FIRST, SECOND], "messages": turns}], family, reader, separate_turns=True)
    for count, sequence in enumerate(example.sequences.values(), 1):
        text = reader.apply_chat_template([turns[0], REPLY, turns[2], REPLY][: 2 * count])
        ids = reader(text=[text], images=[[FIRST, SECOND][:count]], add_special_tokens=False)["input_ids"][0]
        assert sequence.input_ids.tolist() == list(ids) and len(sequence.pictures) == count
    assert count == 2


def test_files_give_what_a_viewer_shows():
    exif = Image.Exif()
    exif[0x0112] = 6  # turn it clockwise
    assert as_shown(encoded(FIRST.rotate(90, expand=True), exif=exif)).tobytes() == FIRST.tobytes()
    clear = Image.new("RGBA", (2, 1), (0, 0, 0, 0))
    clear.putpixel((0, 0), (200, 0, 0, 255))
    for image in (encoded(clear), encoded(clear.convert("P")), encoded(clear, "GIF"), clear):
        assert np.array(as_shown(image)).tolist() == [[[200, 0, 0], [255, 255, 255]]]
    grey = ImageOps.grayscale(FIRST)
    for image in (grey, Image.fromarray(np.array(grey).astype(np.uint16) * 257)):
        assert as_shown(encoded(image)).tobytes() == grey.convert("RGB").tobytes()
    printed = as_shown(encoded(Image.new("RGB", (8, 8), (200, 30, 90)).convert("CMYK"), "JPEG", quality=100))
    assert np.abs(np.array(printed)[0, 0] - [200, 30, 90]).max() <= 2


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"image": "none.png"}, "'none.png' is no file in"),
        ({"image": "cut.png"}, "cut.png cannot be read"),
        ({"image": "a.jsonl"}, "no format that Pillow reads"),
        ({"image": "http://127.0.0.1:9/a.png?key=secret"}, r"a.png\. Download it .* fetch_image_urls=True"),
        ({"question": "<image> and <image>"}, "2 places for an image, and it has 1"),
        ({"image": None, "question": "<image>?"}, "1 places for an image, and it has 0"),
        ({"question": [{"role": "user", "content": [{"type": "video"}]}]}, "'video'"),
        ({"question": [{"role": "user", "content": [{"type": "input_audio"}]}]}, "'input_audio'"),
    ],
)
def test_a_bad_record_is_named_by_the_constructor(changes, message, tmp_path):
    FIRST.save(tmp_path / "a.png")
    (tmp_path / "cut.png").write_bytes(encoded(FIRST)[:500])
    good = {"image": "a.png", "question": "What?", "answer": "Sea"}
    with pytest.raises(ValueError, match=rf"a\.jsonl, line 3.*{message}"):
        read(load_examples(written(tmp_path / "a.jsonl", [good, good, good | changes])))


def test_what_cannot_be_trained_on_is_refused_by_name():
    done = seeing.processed(seeing.processor("gemma3"), PLAIN)
    for record, message in [
        (PLAIN | {"videos": ["a.mp4"]}, "stock Trainer for video"),
        (PLAIN | {"audio": "a.wav"}, "stock Trainer for audio"),
        (
            {name: done[name] for name in done if name != "pixel_values"},
            "4 placeholders for images, and pixel_values for 0",
        ),
        (done | {"pixel_values": done["pixel_values"].repeat(2, 1, 1, 1)}, "pixel_values for 8"),
        ({name: done[name] for name in done if name != "token_type_ids"}, "lacks the token_type_ids"),
        ({"input_ids": [5, 6], "image": FIRST}, "'image' would be left unread"),
    ]:
        with pytest.raises(ValueError, match=message):
            read([record], "gemma3")
    for model, message in (
        (seeing.model("llava"), "need the model's processor"),
        (tiny.model(), "AutoModelForImageTextToText"),
    ):
        with pytest.raises(ValueError, match=message):
            reference.trainer(model, [PLAIN], given={"processing_class": seeing.processor("llava").tokenizer})


def test_a_url_is_fetched_only_when_asked_and_only_once(tmp_path, monkeypatch):
    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *args):
            requests.append(self.path)

    requests = []
    FIRST.save(tmp_path / "a.png")
    monkeypatch.setattr("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", str(tmp_path / "assets"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        records = [PLAIN | {"images": f"http://127.0.0.1:{server.server_port}/a.png"}]
        typed = datasets.Dataset.from_list(records).cast_column("images", datasets.Image())  # which would fetch it
        for data in (records, typed):
            pytest.raises(ValueError, read, data).match("is a URL")
        assert requests == []
        assert_is(*read(typed, fetch_image_urls=True), PLAIN)
        server.shutdown()
    assert requests == ["/a.png"]


def test_an_images_tokens_are_never_cut():
    long = PLAIN | {"answer": "A tide. " * 5}
    (whole,) = read([long])
    (cut,) = read([long], max_length=whole.tokens - 9, overlong="truncate")
    assert cut.opening.tolist() == whole.opening[:-9].tolist()
    late = PLAIN | {"question": "a" * 60 + "<image>"}
    for overlong in ("auto", "truncate", "split"):
        with pytest.raises(ValueError, match=r"Example 1: .* an image's tokens are never cut"):
            read([PLAIN, late], max_length=66, overlong=overlong)
    with pytest.warns(UserWarning, match="dropped"):
        assert len(read([PLAIN, late], max_length=66, overlong="drop")) == 1


def test_whole_images_are_held_out():
    records = [{"image": seeing.image(at % 10), "question": f"{at // 10}?", "answer": "a"} for at in range(60)]
    train, evaluation = ({record["image"].tobytes() for record in half} for half in held_out(records))
    assert (len(train), len(evaluation)) == (9, 1) and not train & evaluation


def test_held_out_images_are_known_by_content_and_take_their_companions_along(tmp_path):
    for at in range(60):
        seeing.image(at % 20).save(tmp_path / f"{at}.png")
    names = [[at, at + 1] if at in range(0, 20, 2) else [at] for at in range(60)]
    records = [{"images": [f"{at}.png" for at in one], "question": "?", "answer": str(one)} for one in names]
    for streaming in (False, True):
        halves = held_out(load_examples(written(tmp_path / "a.jsonl", records), streaming=streaming))
        train, held = ({at % 20 for record in half for at in json.loads(record["answer"])} for half in halves)
        assert (len(train), len(held)) == (18, 2)


@pytest.mark.parametrize("kind", [list, datasets.Dataset.from_list])
@pytest.mark.parametrize("value", [FIRST, "my charts/a.PNG", [encoded(FIRST)]], ids=["image", "path", "bytes"])
def test_an_image_in_a_column_of_another_name_is_not_passed_over(kind, value):
    data = kind([{"picture": value, "question": "What is it?", "answer": "A tide."}])
    assert holds_images(data, Columns()) and not holds_images(data, Columns(unused=("picture",)))
    pytest.raises(ValueError, read, data).match("image_column='picture'")
    assert not read(data, unused_columns=["picture"])[0].pictures
    if not isinstance(value, str):
        assert_is(*read(data, image_column="picture"), PLAIN)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"question": "<image>What?", "answer": "A tide."}, "1 places for an image, and it has 0"),
        ({"images": [FIRST], "messages": asking({"type": "image", "index": 1})}, "Count them from 0"),
        ({"messages": [{"role": "user", "content": "What?", "audio": "a.wav"}, REPLY]}, "the key 'audio'"),
    ],
)
def test_a_place_or_a_sound_without_a_reading_is_refused(record, message):
    pytest.raises(ValueError, read, [record]).match(message)


def test_deep_grey_keeps_its_brightness():
    grey = np.arange(256).reshape(16, 16)
    for deep in (grey.astype("i4"), grey.astype("i4") * 257, grey.astype("u2") * 257, grey.astype("f4") / 255):
        assert np.array_equal(np.array(as_shown(encoded(Image.fromarray(deep), "TIFF")))[..., 0], grey)
    clear = encoded(Image.fromarray(grey.astype("u2")), transparency=0)
    assert np.array(as_shown(clear))[0, :2, 0].tolist() == [255, 0]


def test_a_run_does_not_resume_with_another_processor(tmp_path):
    def trainer(**settings):
        vars((reader := seeing.processor("llava")).image_processor).update(settings)
        options = {"max_steps": 2, "save_strategy": "steps", "save_steps": 1, "output_dir": tmp_path}
        return reference.trainer(seeing.model("llava"), [PLAIN], given={"processing_class": reader}, **options)

    trainer().train()
    pytest.raises(ValueError, trainer(resample=0).train, True).match("the processor's resample changed from 3 to 0")
