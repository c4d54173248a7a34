"""Config files as people save them, and files that are no config."""

import pytest

from fixtures.configs import CONFIGS, rewritten
from fixtures.versions import TRAINER_READS_THE_WHOLE_FILE, needs
from shardcheck.errors import BadInput
from shardcheck.hf.config.reading import read_config

CLASSES = "fsdp_transformer_layer_cls_to_wrap"


def refusal(path):
    with pytest.raises(BadInput) as caught:
        read_config(path)
    return str(caught.value)


def assert_reads_like_the_clean_file(path):
    config, clean = read_config(path), read_config(CONFIGS / path.name)
    assert (config.settings, config.world_size) == (clean.settings, clean.world_size)
    assert config.findings == ()
    return config


@pytest.mark.parametrize("name", ["fsdp1.yaml", "trainer.json"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_windows_line_ends_and_encodings(name, encoding, tmp_path):
    path = tmp_path / name
    path.write_text((CONFIGS / name).read_text(), encoding=encoding, newline="\r\n")
    config = assert_reads_like_the_clean_file(path)
    library_opens_it = encoding == "utf-8" or (encoding, name) == ("utf-8-sig", "fsdp1.yaml")
    assert any("save it as plain UTF-8" in note for note in config.notes) != library_opens_it


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_accents_and_curly_quotes_in_a_comment(encoding, tmp_path):
    path = tmp_path / "fsdp1.yaml"
    comment = "# Ren\u00e9e\u2019s\u00a0config\n"
    path.write_text(comment + (CONFIGS / path.name).read_text(), encoding=encoding)
    config = assert_reads_like_the_clean_file(path)
    assert any("itself cannot open" in note for note in config.notes) == (encoding == "cp1252")


def test_an_accent_in_a_value_of_a_cp1252_file(tmp_path):
    path = tmp_path / "fsdp1.yaml"
    text = "main_training_function: cr\u00e9\u00e9\n" + (CONFIGS / path.name).read_text()
    path.write_text(text, encoding="cp1252")
    assert any("cannot open" in note for note in assert_reads_like_the_clean_file(path).notes)


def test_a_replacement_character_is_valid_utf_8(tmp_path):
    path = tmp_path / "fsdp1.yaml"
    path.write_text("# Ren\ufffde\n" + (CONFIGS / path.name).read_text(), encoding="utf-8")
    assert assert_reads_like_the_clean_file(path).file_notes == ()


@pytest.mark.parametrize(
    ("name", "old", "new", "line"),
    [
        ("fsdp1.yaml", "'no'", "\u2018no\u2019", 2),
        ("fsdp1.yaml", "  fsdp_", "\u00a0\u00a0fsdp_", 6),
        ("trainer.json", '"version"', "\u201cversion\u201d", 2),
    ],
)
def test_cp1252_in_a_key_or_a_value_is_named(name, old, new, line, tmp_path):
    path = tmp_path / name
    path.write_text((CONFIGS / name).read_text().replace(old, new), encoding="cp1252")
    assert refusal(path).startswith(f"{path}:{line}: ")
    assert "not saved as UTF-8" in refusal(path)


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("fsdp1.yaml", "\n", "  # a comment, with \u2018quotes\u2019\n\n"),
        ("fsdp1.yaml", "processes: 2", "processes: '2'"),
        ("fsdp1.yaml", "version: 1", 'version: "1"'),
        ("fsdp1.yaml", "true", "'True'"),
        ("fsdp1.yaml", "false", '"false"'),
        ("fsdp1.yaml", "false", "no"),
        ("fsdp1.yaml", "FULL_SHARD", "full_shard"),
        ("fsdp1.yaml", "TRANSFORMER_BASED_WRAP", "transformer_based_wrap"),
        ("fsdp2.yaml", "bf16", "BF16"),
        ("trainer.json", "  ", "\t"),
        ("trainer.json", "true", '"True"'),
        ("trainer.json", "2", '"2"'),
        ("trainer.json", '  "', '  "fsdp_'),
    ],
)
def test_spellings_that_the_library_allows(name, old, new, tmp_path):
    assert_reads_like_the_clean_file(rewritten(name, tmp_path, (old, new)))


@pytest.mark.parametrize(
    ("name", "old", "new", "line", "cause"),
    [
        ("fsdp1.yaml", "'no'", "\u2018no\u2019", 2, "curly quotes"),
        ("fsdp1.yaml", "'no'", "no", 2, "unquoted no"),
        ("fsdp1.yaml", "  fsdp_", "fsdp_", 6, "lost the indentation"),
        ("fsdp1.yaml", "  fsdp_use", "fsdp_use", 11, "lost the indentation"),
        ("fsdp1.yaml", "  fsdp_", "\u00a0\u00a0fsdp_", 6, "non-breaking space"),
        ("fsdp1.yaml", "  fsdp_", "\tfsdp_", 6, "tab"),
        ("fsdp1.yaml", "  fsdp_use", "   fsdp_use", 11, "not valid YAML"),
        ("fsdp1.yaml", "type: FSDP", "type:\u00a0FSDP", 1, "non-breaking space"),
        ("fsdp1.yaml", "distributed", "```yaml\ndistributed", 1, "Markdown fence"),
        ("fsdp1.yaml", "fsdp_version: 1", f"{CLASSES}: A, B", 6, "' B'"),
        ("fsdp1.yaml", "fsdp_version: 1", f"{CLASSES}: [A, B]", 6, "brackets"),
        ("fsdp1.yaml", "fsdp_version: 1", f"{CLASSES}: \u201cA\u201d", 6, "curly quotes"),
        ("trainer.json", '"version"', "\u201cversion\u201d", 2, "curly quotes"),
        ("trainer.json", "2,", "2, // FSDP2", 2, "no comments"),
        ("trainer.json", "true", "True", 4, "Python"),
    ],
)
def test_a_mistake_that_stops_the_library_is_named(name, old, new, line, cause, tmp_path):
    path = rewritten(name, tmp_path, (old, new))
    assert refusal(path).startswith(f"{path}:{line}: ")
    assert cause in refusal(path).removeprefix(str(path))


def test_a_trailing_comma_in_json(tmp_path):
    assert "last comma" in refusal(rewritten("trainer.json", tmp_path, ("false", "false,")))


@pytest.mark.parametrize(
    ("name", "old", "new", "line", "cause"),
    [
        ("fsdp1.yaml", "fsdp_version: 1", "fsdp_offload_params: true", 6, "duplicate key"),
        ("fsdp1.yaml", "type: FSDP", "type: no", 1, "unquoted no"),
        ("trainer.json", '"version": 2', '"cpu_offload": true', 2, "duplicate key"),
        ("trainer.json", "false", '"false"', 5, "quoted 'false'"),
    ],
)
def test_a_mistake_that_the_library_misreads_is_a_warning(name, old, new, line, cause, tmp_path):
    finding = read_config(rewritten(name, tmp_path, (old, new))).findings[0]
    assert (finding.cause, finding.location.line) == ("misread-value", line)
    assert cause in finding.message


def test_quoted_numbers_that_stop_the_library_are_read_as_meant_and_named(tmp_path):
    path = rewritten("fsdp1-hybrid.yaml", tmp_path, (": 8", ": '8'"), (": 64", ": '64'"))
    config = read_config(path)
    assert config.settings == read_config(CONFIGS / path.name).settings
    assert [finding.location.line for finding in config.findings] == [2, 3]
    assert "would not start" in config.findings[0].message


@needs(TRAINER_READS_THE_WHOLE_FILE)
def test_a_misread_value_runs_as_the_library_reads_it(tmp_path):
    assert read_config(rewritten("trainer.json", tmp_path, ("false", '"false"'))).settings.offload


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.json", '{"zero_optimization": {"stage": 3}}', "DeepSpeed"),
        ("a.json", '{"model_type": "llama"}', "a model's config"),
        ("a.json", '{"name": "app", "version": "1.0.0"}', "neither"),
        ("a.json", "[1, 2]", "no keys"),
        ("a.yaml", "base_model: gpt2\nfsdp_config: {}", "a training recipe"),
        ("a.yaml", "fsdp_version: 2", "FSDP keys alone"),
        ("a.yaml", "num_processes: 2", "add `distributed_type: FSDP`"),
        ("a.yaml", "compute_environment: AMAZON_SAGEMAKER", "SageMaker"),
        ("a.yaml", "# nothing", "is empty"),
        ("a.bin", "PK\x03\x04\x00\x00", "not a text file"),
    ],
)
def test_other_kinds_of_file_are_told_apart(name, content, words, tmp_path):
    (tmp_path / name).write_text(content)
    assert words in refusal(tmp_path / name)


def test_a_missing_file_and_a_folder(tmp_path):
    assert "does not exist" in refusal(tmp_path / "fsdp.yaml")
    assert "is not a file" in refusal(tmp_path)


def test_yaml_runs_no_code(tmp_path):
    path, witness = tmp_path / "a.yaml", tmp_path / "made"
    path.write_text(f"distributed_type: !!python/object/apply:os.mkdir ['{witness}']")
    assert "plain values only" in refusal(path)
    assert not witness.exists()


def tenfold_aliases(levels):
    lists = [f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 10)}]" for n in range(levels)]
    return "\n".join(["a0: &a0 [x]", *lists])


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        pytest.param("a.yaml", "#" * 1_100_000, "over 1 MB", id="size"),
        pytest.param("a.yaml", "a: " + "[" * 100_000, "nested", id="yaml-nesting"),
        pytest.param("a.json", "[" * 100_000, "nesting", id="json-nesting"),
        pytest.param("a.yaml", tenfold_aliases(12), "aliases", id="aliases"),
        pytest.param("a.yaml", "a: &a [*a]", "aliases", id="endless-alias"),
    ],
)
def test_a_file_that_blows_up_is_refused(name, content, words, tmp_path):
    (tmp_path / name).write_text(content)
    assert words in refusal(tmp_path / name).replace(str(tmp_path), "")
