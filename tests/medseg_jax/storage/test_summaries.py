from etils import epath

from medseg_jax.storage.seals import renew_summary


def test_a_summary_is_renewed_and_each_edit_of_it_is_kept(tmp_path):
    table = epath.Path(tmp_path / "table.csv")
    table.write_text("unsealed")
    for content in ("unsealed", "one seed", "two seeds"):
        renew_summary(table, content.encode())
    for edit in ("my notes", "more notes"):
        table.write_text(edit)
        renew_summary(table, b"three seeds")
    assert {path.name: path.read_text() for path in tmp_path.glob("table*")} == {
        "table.csv": "three seeds",
        "table-earlier-1.csv": "my notes",
        "table-earlier-2.csv": "more notes",
    }
