"""What a wrong or damaged file gets: a FormatError that says what the file is."""

import io
import json
import pickle
import random
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from model_files import Instance, Raw, View, exported, torchscript, unzipped, zipped

import opscript

WEIGHT = np.full(4, 1234.5, np.float32)
CODE = """
    class M(Module):
      __parameters__ = ["w", ]
      w : Tensor
      sizes : List[int]
      size : Final[Tuple[int, float]] = (1, -inf)
      def forward(self: __torch__.M, x: Tensor, n: int=2) -> Tensor:
        for _0 in range(n):
          x = torch.mul(x, self.w)
        return torch.add(x, CONSTANTS.c0)
"""
SAVED = Path(__file__).with_name("data") / "version_1.opscript"


def holding(weight):
    return torchscript(CODE, {"w": weight, "sizes": [1, 2]}, (WEIGHT + 1,))


WHOLE = zipped(holding(WEIGHT))


def with_layout(code):
    members = exported(WEIGHT)
    return zipped({name: re_laid(text, code) if name.endswith(".json") else text for name, text in members.items()})


def re_laid(text, code):
    return text.replace('"layout": 7', f'"layout": {code}')


CASES = {
    "empty": b"",
    "truncated": WHOLE[: len(WHOLE) // 2],
    "checksum": WHOLE.replace(WEIGHT.tobytes(), bytes(16)),
    "git-LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n",
    "torch.save checkpoint with the Python object 'os.getcwd'": zipped({"data.pkl": b"cos\ngetcwd\n)R."}),
    "checkpoint": pickle.dumps(0x1950A86A20F9469CFC6C, 2) + b"rest",
    "damaged": (20).to_bytes(8, "little") + b"{}",
    "web page": b"<!DOCTYPE html><html>",
    "no known format": b"hello",
    "holds no model": zipped({"notes.txt": ""}),
    "fewer than 8 bits": zipped(holding(Raw(b"ctorch\nQUInt4x2Storage\n"))),
    "sparse": zipped(holding(Raw(b"ctorch._utils\n_rebuild_sparse_tensor\n"))),
    "sparse tensors": with_layout(1),
    "AOTInductor": zipped({"archive_format": "pt2"}),
    "version 11": zipped(holding(WEIGHT) | {"version": "11"}),
    "does not fit in its storage": zipped(holding(View(WEIGHT, 1, (4,), (1,)))),
    "does not fit": zipped(holding(View(WEIGHT, 0, (2**40, 2**40), (2**40, 1)))),
    "'data/0' is missing": zipped({name: data for name, data in holding(WEIGHT).items() if name != "data/0"}),
    "does not define": zipped(holding(Instance("Other", {}))),
    "nests past the limit": zipped(holding(Raw(b")" + b"\x85" * 100_000))),
    "function 'deep' nests past the limit": zipped(
        torchscript("def deep(a: bool):\n" + "".join(" " * depth + "if a:\n" for depth in range(1, 120)))
    ),
    "format version 2": zipped({"opscript.json": '{"version": 2}'}),
}


@pytest.mark.parametrize("words", CASES)
def test_the_error_says_what_the_file_is(tmp_path, words):
    (path := tmp_path / "model.pt").write_bytes(CASES[words])
    with pytest.raises(opscript.FormatError) as caught:
        opscript.load(path)
    assert caught.value.message.startswith(str(path)) and words in caught.value.message.removeprefix(str(path))


def test_a_pickle_cannot_name_python_objects():
    sys.modules.pop("colorsys", None)
    with pytest.raises(opscript.FormatError, match="colorsys.rgb_to_hls"):
        opscript.load(io.BytesIO(zipped(holding(Raw(b"ccolorsys\nrgb_to_hls\n)R")))))
    assert "colorsys" not in sys.modules


@pytest.mark.parametrize("expression", ['eval("1")', '__import__("os")', "x.__class__", "self.__class__"])
def test_code_cannot_name_python_objects(expression):
    code = f"class M(Module):\n  def forward(self: __torch__.M, x: Tensor) -> Any:\n    return {expression}"
    with pytest.raises(opscript.FormatError):
        opscript.load(io.BytesIO(zipped(torchscript(code))))(WEIGHT)


def test_a_stated_size_is_checked_before_it_is_allocated():
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, content in holding(WEIGHT).items():
            archive.writestr(f"model/{name}", content)
        archive.getinfo("model/data/0").file_size = 2**50
    file.seek(0)
    with pytest.raises(opscript.FormatError, match="impossible size"):
        opscript.load(file)


def test_the_limit_on_code_and_metadata_is_adjustable():
    size = sum(len(data) for name, data in unzipped(WHOLE).items() if name[-1] != "0")
    assert opscript.load(io.BytesIO(WHOLE), metadata_limit=size).sizes == [1, 2]
    with pytest.raises(opscript.FormatError, match=f"limit of {size - 1:,} bytes"):
        opscript.load(io.BytesIO(WHOLE), metadata_limit=size - 1)


def test_shared_lists_are_not_expanded():
    doubling = b"]q\x00" + b"](h\x00h\x00eq\x00" * 60
    model = opscript.load(io.BytesIO(zipped(torchscript(CODE, {"w": WEIGHT, "sizes": Raw(b"](%be" % doubling)}))))
    assert model.sizes[-1][0] is model.sizes[-1][1]


def changed_bytes(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice((1, 1, 2, 5))):
        at, other = rng.randrange(len(data) + 1), rng.randrange(len(data) + 1)
        new = rng.choice((rng.randbytes(1), b"", b"\xff" * 4, b"0", b"9", data[other : other + rng.randrange(12)]))
        data[at : at + rng.choice((len(new), 1, 8))] = new
    return bytes(data)


def changed_json(text, rng):
    def places(value):
        keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
        return [place for key in keys for place in [(value, key), *places(value[key])]]

    whole = json.loads(text)
    (holder, key), (other, other_key) = rng.choices(places(whole), k=2)
    holder[key] = rng.choice(
        (None, -1, 0, 1, 2**70, 1.5, "", "x", [], [0], {}, json.loads(json.dumps(other[other_key])))
    )
    return json.dumps(whole)


def damage(data, rng):
    """Mostly inside one member, under a right checksum, so that the damage reaches the reader behind the zip."""
    if rng.random() < 0.2:
        return changed_bytes(data, rng)
    members = unzipped(data)
    name = rng.choice([name for name in members if name.endswith((".pkl", ".py", ".json", ".ir"))])
    change = changed_json if name.endswith(".json") and rng.random() < 0.8 else changed_bytes
    return zipped(members | {name: change(members[name], rng)})


def saved(data):
    opscript.save(opscript.load(io.BytesIO(data)), file := io.BytesIO())
    return file.getvalue()


@pytest.mark.parametrize(
    "make", [lambda: WHOLE, lambda: zipped(exported(WEIGHT)), lambda: saved(WHOLE), SAVED.read_bytes], ids=range(4)
)
def test_random_damage_gives_nothing_but_format_errors(make):
    data, rng, refused = make(), random.Random(0), 0
    for _ in range(300):
        try:
            loaded = opscript.load(io.BytesIO(damage(data, rng)))
            getattr(loaded, "graph", None)
        except opscript.FormatError:
            refused += 1
    assert refused > 150
