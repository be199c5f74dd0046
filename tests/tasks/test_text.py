"""Files in other encodings are read, and the user is told which was taken."""

import pytest

from rftkit.errors import UsageError


@pytest.mark.parametrize(
    ("prompt", "encoding"),
    [
        ("Zażółć gęślą jaźń", "Windows-1250"),
        ("Где мой заказ?", "Windows-1251"),
        ("Où est ma carte bancaire ?", "Windows-1252"),
        ("注文した商品はいつ届きますか", "cp932"),
        ("Café", "UTF-16"),
    ],
)
def test_another_encoding_is_read_and_named(read, prompt, encoding):
    found = read("t.csv", f"prompt,team\n{prompt},billing\n".encode(encoding))
    assert found.rows == [{"prompt": prompt, "team": "billing"}]
    (warning,) = found.warnings
    assert f"t.csv is not utf-8, and is read as {encoding}".lower() in warning.lower()
    assert prompt in warning and "`tasks.encoding`" in warning


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize(
    "prompt",
    [
        "Café",
        "\x1b[31mred\x1b[0m",
        "1+AGE-2 ~{<:Ky~}",
        "<meta charset=shift_jis> C:\\~",
        "<meta charset=iso-8859-1> é",
        pytest.param("x" * 300_000 + "é", id="late accent"),
    ],
)
def test_utf8_needs_no_remark_whatever_it_resembles(read, prompt, encoding):
    found = read("t.csv", f"prompt\n{prompt}\n".encode(encoding))
    assert (found.rows, found.warnings) == ([{"prompt": prompt}], [])


@pytest.mark.parametrize("name", ["t.jsonl", "t.json", "t.txt"])
@pytest.mark.parametrize(("encoding", "line"), [("cp1252", 2), ("utf-16", 1)])
def test_json_is_utf8_unless_an_encoding_is_given(read, name, encoding, line):
    data = '{"prompt": "Hi"}\n{"prompt": "£5 refund"}\n'.encode(encoding)
    with pytest.raises(UsageError, match=f"{name}, line {line}, is not UTF-8"):
        read(name, data)
    assert read(name, data, encoding=encoding).rows[1] == {"prompt": "£5 refund"}


def test_a_given_encoding_overrides_detection(read):
    found = read("t.csv", "prompt\naño\n".encode("cp850"), encoding="cp850")
    assert found.rows == [{"prompt": "año"}] and "is read as cp850" in found.warnings[0]


def test_a_text_too_short_to_detect_shows_how_it_was_read(read):
    data = "prompt,team\n注文はどこですか,billing\n".encode("cp932")
    found = read("t.csv", data)
    assert found.rows[0]["prompt"] in found.warnings[0] and "`tasks.encoding`" in found.warnings[0]
    assert read("t.csv", data, encoding="cp932").rows[0]["prompt"] == "注文はどこですか"


def test_a_file_of_two_encodings_shows_its_garbling_and_its_odd_line(read):
    mixed = "prompt\nLe café\n".encode() + "Le thé est prêt\n".encode("cp1252")
    assert "Le cafÃ©" in read("t.csv", mixed).warnings[0]
    with pytest.raises(UsageError, match=r"t\.csv, line 3, is not utf-8\. Save it as UTF-8"):
        read("t.csv", mixed, encoding="utf-8")


def test_a_file_that_breaks_off_inside_a_character_is_refused(read):
    with pytest.raises(UsageError, match=r"t\.csv, line 2, is not UTF-16"):
        read("t.csv", "prompt\nabc".encode("utf-16")[:-1])
