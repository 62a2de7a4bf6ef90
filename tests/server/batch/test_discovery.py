import tempfile
from pathlib import Path
from unicodedata import normalize

from hypothesis import given
from hypothesis import strategies as st

from longread.batch.discovery import DirectoryWalker, DiscoveredFile, Shard

NAMES = st.lists(st.sampled_from(["a", "A", "é", "e\u0301b", ".pdf", ".PDF", ".png", ".md"]), max_size=3).map(
    lambda pieces: "a" + "".join(pieces)
)


@given(st.dictionaries(NAMES, st.booleans(), max_size=8), st.sampled_from([".md", ".pdf"]), st.integers(1, 4))
def test_output_paths_are_unique_ignoring_case_and_each_file_has_one_shard(names, suffix, shard_count):
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        for file, is_directory in names.items():
            if not (directory / file).exists():
                (directory / file).mkdir() if is_directory else (directory / file).write_bytes(b"%PDF-")
        items = [
            entry
            for entry in DirectoryWalker(directory / "out", suffix).discover_files([directory])
            if isinstance(entry, DiscoveredFile)
        ]
        directory_names = {normalize("NFC", entry.name).casefold() for entry in directory.iterdir() if entry.is_dir()}
        assert {item.relative_input_path for item in items} == {
            entry.name for entry in directory.iterdir() if entry.is_file()
        }
    assert len({normalize("NFC", item.relative_output_path).casefold() for item in items} - directory_names) == len(
        items
    )
    assert all(
        sum(Shard(1 + index, shard_count).contains_path(item.relative_input_path) for index in range(shard_count)) == 1
        for item in items
    )
