"""Users' text cannot drive the terminal."""

from rftkit.console import one_line


def test_a_value_stays_on_its_line():
    assert one_line("é\nPass:\r\x1b[2K\u2028\x85\t") == r"é\nPass:\r\x1b[2K\u2028\x85\t"
