"""Feed the table reader absurd and damaged JSON or workbooks, with 512 MB of memory to spare. Linux only.

    python tests/medseg_jax/data/fuzz_tables.py json --seconds 600
    python tests/medseg_jax/data/fuzz_tables.py xlsx --seconds 600

Each file must give cases or a `UserError` within 5 s of CPU. Any other error, a refused allocation included,
fails, and leaves the file behind.
"""

import argparse
import collections
import datetime
import io
import json
import random
import re
import resource
import shutil
import signal
import tempfile
import time
import zipfile
from pathlib import Path

import openpyxl
from PIL import Image

from medseg_jax import UserError
from medseg_jax.config.settings import DataSettings, Folder
from medseg_jax.data.layouts import read_data_set
from medseg_jax.data.problems import Problems

_SPARE_BYTES, _SECONDS_EACH = 2**29, 5
_KEYS = ["image", "mask", "text", "split", "patient", "label", "mask_value", "is_test", "case_id", "target"]
_KEYS += ["train", "test", "training", "data", "columns", "a.png", "b.png", "", "0", "\ud800"]
_NAMES = [
    "a",
    "b.png",
    "001",
    "masks/a.png",
    "C:\\x\\a.png",
    "images/../" * 200,
    "x/" * 500,
    "a\0",
    "x" * 300,
]
_SCALARS = [*_NAMES, "train", "test", "#N/A", "red", "1,2", "²", "\ud800", "", " ", "9" * 5000]
_SCALARS += [None, True, 0, 1, 2, -1, 1.0, 1e308, 10**400, float("nan"), float("inf")]
_ROWS = [
    {"image": "a.png", "mask": "a.png", "text": "cyst", "split": "train", "patient": 1, "label": 1},
    {"image": "b.png", "mask": "b.png", "text": "duct", "split": "test", "patient": 2, "label": 2},
]
_ATTRIBUTES = [
    b"",
    b"0",
    b"-1",
    b"1e9",
    b"2000000000",
    b"XFD1048576",
    b"ZZZ1",
    b"A1:XFD1048576",
    b"A:A",
    b"2:3",
]
_ATTRIBUTES += [b"C3:A1", b"A0", b"s", b"b", b"d", b"e", b"n", b"str", b"inlineStr", b"nan", b"9" * 5000]


class TooSlowError(BaseException):
    """No handler of the reader's may swallow it."""


def damage(content, rng):
    content = bytearray(content)
    for _ in range(rng.randint(1, 3)):
        at, other = rng.randrange(len(content) + 1), rng.randrange(len(content) + 1)
        piece = content[other : other + rng.choice([4, 40])]
        patch = rng.choice([rng.randbytes(1), b"\xff" * 4, piece, piece * 300, b""])
        content[at : at + rng.choice([0, 1, len(piece)])] = patch
    return bytes(content)


def json_files(rng):
    def value(depth):
        if depth == 0 or (draw := rng.random()) < 0.4:
            return rng.choice(_SCALARS)
        if draw < 0.7:
            return [value(depth - 1) for _ in range(rng.randint(0, 3))] * rng.choice(
                [1, 1, 30 if depth == 1 else 2]
            )
        return {rng.choice(_KEYS): value(depth - 1) for _ in range(rng.randint(0, 4))}

    yield ".json", b"[" * 10**5
    yield ".json", b'[{"image": "a", "text": "x", "notes": ' + b"[" * 900 + b"1, 2" + b"]" * 900 + b"}]"
    yield ".json", json.dumps([{"image": "a", "text": "x", f"k{i}": 1} for i in range(10**4)]).encode()
    yield ".json", json.dumps([{"image": "x/" * 5000, "text": "x"}]).encode()
    wide = {"image": ["a"] * 10**4, "text": "x"} | {f"k{i}": 1 for i in range(10**4)}
    yield ".json", json.dumps([wide]).encode()
    while True:
        rows = [row | {rng.choice(_KEYS): value(3) for _ in range(rng.randint(0, 2))} for row in _ROWS]
        shapes = [
            rows,
            value(4),
            {"train": rows[:1], rng.choice(_KEYS): rng.choice([rows[1:], value(2)])},
            {key: [row.get(key) for row in rows] for key in rows[0]},
            {"a.png": rows[0], "b.png": value(2)},
            {"columns": list(rows[0]), "data": [list(row.values()) for row in rows]},
        ]
        suffix = rng.choice([".json", ".json", ".json", ".jsonl"])
        text = json.dumps(rng.choice(shapes)) if suffix == ".json" else "\n".join(map(json.dumps, rows))
        yield suffix, damage(text.encode(), rng) if rng.random() < 0.3 else text.encode()


def workbook_files(rng):
    def parts_of(seed):
        book = openpyxl.Workbook()
        for sheet, row in zip((book.active, book.create_sheet("test")), _ROWS, strict=True):
            odd = [True, 1.5, "=1+1", "#REF!", datetime.date(2020, 1, 2), datetime.timedelta(1), None, "b"]
            for cells in (row, row.values(), [seed.choice([cell] * 40 + odd) for cell in row.values()]):
                sheet.append(list(cells))
            sheet.merge_cells("E2:E3")
        book.save(file := io.BytesIO())
        with zipfile.ZipFile(file) as archive:
            return {name: archive.read(name) for name in archive.namelist()}

    def zipped(parts):
        with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            for name, content in parts.items():
                archive.writestr(name, content)
        return file.getvalue()

    def with_odd_value(content):
        if not (places := list(re.finditer(rb'(?<==")[^"]*|(?<=>)[^<]+', content))):
            return content
        place = rng.choice(places)
        return content[: place.start()] + rng.choice(_ATTRIBUTES) + content[place.end() :]

    books, sheet = [parts_of(rng) for _ in range(30)], "xl/worksheets/sheet1.xml"
    entities = b"".join(b'<!ENTITY e%d "%s">' % (i + 1, b"&e%d;" % i * 10) for i in range(9))
    far = b"".join(b'<row r="%d"><c r="XFD%d"><v>1</v></c></row>' % (i, i) for i in range(4, 10**4))
    for content in (
        b'<!DOCTYPE x [<!ENTITY e0 "text">' + entities + b"]>" + books[0][sheet].replace(b"cyst", b"&e9;"),
        books[0][sheet].replace(b"</sheetData>", far + b"</sheetData>"),
        books[0][sheet]
        .replace(b"</sheetData>", far + b"</sheetData>")
        .replace(b'<mergeCell ref="E2:E3" />', b'<mergeCell ref="A2:XFD1048576" />' * 10**4),
    ):
        yield ".xlsx", zipped(books[0] | {sheet: content})
    while True:
        parts, draw = dict(rng.choice(books)), rng.random()
        for name in rng.choices([sheet] * 8 + list(parts), k=rng.choice([0, 1, 1, 1, 3])):
            parts[name] = with_odd_value(parts[name]) if draw < 0.7 else damage(parts[name], rng)
        if draw < 0.05:
            del parts[rng.choice(list(parts))]
        yield ".xlsx", damage(zipped(parts), rng) if draw > 0.9 else zipped(parts)


def feed(files, seconds):
    def give_up(*_):
        raise TooSlowError

    signal.signal(signal.SIGPROF, give_up)
    folder, end = Path(tempfile.mkdtemp()), time.monotonic() + seconds
    for kind in ("images", "masks"):
        (folder / kind).mkdir()
        for name in ("a", "b", "001"):
            Image.new("L", (2, 2), 1).save(folder / kind / f"{name}.png")
    print(f"Writing to {folder}", flush=True)
    outcomes, slowest = collections.Counter(), 0.0
    while time.monotonic() < end:
        suffix, content = next(files)
        (path := folder / f"table{suffix}").write_bytes(content)
        start, problems = time.process_time(), Problems(collect=outcomes.total() % 2 == 1)
        signal.setitimer(signal.ITIMER_PROF, _SECONDS_EACH)
        try:
            cases = read_data_set(Folder(path=str(folder)), DataSettings(), problems).cases
            assert all(prompt.encode() for case in cases for prompt in case.prompts)
            outcomes["refused" if problems.found else "read"] += 1
        except UserError as error:
            assert not isinstance(error.__cause__, MemoryError)
            outcomes["refused"] += 1
        slowest = max(slowest, time.process_time() - start)
        path.unlink()
    signal.setitimer(signal.ITIMER_PROF, 0)
    shutil.rmtree(folder)
    print(f"{outcomes['read']} read, {outcomes['refused']} refused; the slowest took {slowest * 1e3:.0f} ms")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("kind", choices=["json", "xlsx"])
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    cap = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + _SPARE_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    files = (json_files if arguments.kind == "json" else workbook_files)(random.Random(arguments.seed))
    feed(files, arguments.seconds)
