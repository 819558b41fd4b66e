"""A converted folder is whole, has its encoder's tokenizer, and tells nothing of the machine."""

import json
import shutil

import numpy as np
import pytest

from conversion import ConversionError, load_pretrained
from conversion.tokenizer_files import read_tokenizer
from medseg_jax.errors import UserError
from medseg_jax.porting.convert import convert
from tests import repositories
from tests.repositories import WORDS


def edit_json(file, change):
    file.write_text(json.dumps(change(json.loads(file.read_text()))))


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = repositories.write_small_distilbert(tmp_path_factory.mktemp("ward7") / "source")
    paths = {"_name_or_path": "ward7/run", "data": {"folders": [str(folder), "C:\\ward7"]}}
    edit_json(folder / "config.json", lambda config: config | paths)
    (folder / "tokenizer_config.json").write_text(json.dumps({"special_tokens_map_file": str(folder)}))
    convert(folder, folder.with_name("converted"))
    return folder


@pytest.fixture
def converted(source, tmp_path):
    return shutil.copytree(source.with_name("converted"), tmp_path / "converted")


def test_it_holds_no_local_path(converted):
    assert not [file for file in converted.iterdir() if b"ward7" in file.read_bytes()]


def without(key):
    return lambda file: edit_json(file, lambda content: {k: v for k, v in content.items() if k != key})


@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        ("flax_model.safetensors", lambda f: f.write_bytes(f.read_bytes()[:-999] + bytes(999)), "checksum"),
        ("vocab.txt", lambda file: file.write_text("\n".join(WORDS[:5] + WORDS[:4:-1])), "checksum"),
        ("config.json", lambda file: edit_json(file, lambda config: config | {"n_heads": 2}), "checksum"),
        ("vocab.txt", lambda file: file.unlink(), "is missing"),
        ("tokenizer.json", lambda file: file.write_text("{}"), "was added"),
        ("conversion.json", without("sha256"), "lacks the sha256"),
    ],
)
def test_a_changed_file_is_refused_by_name(converted, name, damage, cause):
    damage(converted / name)
    with pytest.raises(ConversionError, match=f"{name} .*{cause}"):
        load_pretrained(converted)


def test_version_1_opens_without_checksums(source, converted):
    stored = {"format_version": 1, "source": "bert", "revision": None, "layout": "Hugging Face"}
    (converted / "conversion.json").write_text(json.dumps(stored))
    np.testing.assert_equal(load_pretrained(converted), load_pretrained(source))


def write_vocabulary(folder, words):
    folder.mkdir()
    (folder / "vocab.txt").write_text("\n".join(words))
    return folder


def test_a_given_tokenizer_replaces_the_one_beside_the_weights(medseg, source, tmp_path):
    given = write_vocabulary(tmp_path / "given", [*WORDS[:-1], "polyp"])
    medseg("convert", source, "--out", tmp_path / "out", "--prefix", "distilbert", "--tokenizer", given)
    assert read_tokenizer(tmp_path / "out").encode("polyp").ids == [2, 10, 3]
    assert not (tmp_path / "out/tokenizer_config.json").exists()


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ([*WORDS, "polyp"], "has 12 tokens, and the encoder 11"),
        (WORDS[:7], "has 7 tokens"),
        (WORDS[::-1], "pad_token_id is 10, and the encoder's 0"),
    ],
)
def test_another_encoders_tokenizer_is_refused(source, tmp_path, words, cause):
    with pytest.raises(UserError, match=cause):
        convert(source, tmp_path / "out", tokenizer=write_vocabulary(tmp_path / "given", words))
    assert not (tmp_path / "out").exists()


def test_a_slightly_smaller_tokenizer_is_told_by_its_own_encoder(tmp_path):
    model = repositories.small_distilbert()
    model.resize_token_embeddings(2000, mean_resizing=False)
    source = repositories.save_as_pickle(model, tmp_path / "source")
    given = write_vocabulary(tmp_path / "given", [*WORDS, *map(str, range(1839))])
    (given / "config.json").write_text('{"vocab_size": 1850}')
    with pytest.raises(UserError, match="an encoder with 1850 tokens"):
        convert(source, tmp_path / "out", tokenizer=given)


def test_a_cased_tokenizer_stays_cased_without_its_settings(converted):
    tokenizer = read_tokenizer(converted)
    tokenizer.normalizer.lowercase = False
    tokenizer.save(str(converted / "tokenizer.json"))
    (converted / "tokenizer_config.json").unlink()
    assert read_tokenizer(converted).encode("The the").tokens == ["[CLS]", "[UNK]", "the", "[SEP]"]
