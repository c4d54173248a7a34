import pytest

from shardcheck import BadInput
from shardcheck.data.quantities import parse_size


@pytest.mark.parametrize(
    ("text", "nbytes"),
    [
        ("80GB", 80 * 10**9),
        ("80 GiB", 80 * 2**30),
        ("80g", 80 * 2**30),
        (" 1.5Ti ", 3 * 2**39),
        ("512mb", 512 * 10**6),
        ("100B", 100),
        ("85899345920", 80 * 2**30),
        (4096, 4096),
    ],
)
def test_sizes_parse(text, nbytes):
    assert parse_size(text) == nbytes


@pytest.mark.parametrize("text", ["", "lots", "80", "-1GB", "0GiB", "nanGB", "80 GiB!", "8 0GB"])
def test_nonsense_exits_2(cli, text):
    result = cli("memory", "--model", "llama", f"--limit={text}")
    assert result.exit_code == 2
    assert "is not a size" in result.stderr


@pytest.mark.parametrize("value", [True, 1.5, -1])
def test_only_whole_bytes_are_a_size(value):
    with pytest.raises(BadInput):
        parse_size(value)


@pytest.mark.parametrize("flag", ["--seq-len=0", "--seq-len=99999999999", "--batch-size=-1"])
def test_an_impossible_batch_exits_2(cli, flag):
    assert cli("memory", "--model", "llama", flag).exit_code == 2
