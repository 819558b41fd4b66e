"""Changing and searching the folders of models and exports."""

import json
import os
from pathlib import Path


def as_first_version(description):
    content = json.loads(description.read_bytes())
    del content["checksums"], content["checksum_of_keys"]
    description.write_text(json.dumps(content | {"format_version": 1}))


def files_naming(path, *folders):
    files = [file for folder in folders for file in Path(folder).rglob("*") if file.is_file()]
    assert files
    return [file for file in files if os.fsencode(path) in file.read_bytes()]


def damaged_descriptions(description):
    """Yields while the file lacks each key in turn, and while that key has a value that fits none."""

    def entries(node):
        for key, value in list(node.items()) if isinstance(node, dict) else ():
            yield node, key, value
            yield from entries(value)

    content = json.loads(description.read_bytes())
    for parent, key, value in entries(content):
        for damaged in ({}, {key: {"stray": 1}}):
            parent.pop(key, None)
            parent.update(damaged)
            description.write_text(json.dumps(content))
            yield key
        parent[key] = value
    description.write_text(json.dumps(content))
