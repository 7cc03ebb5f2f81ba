import re

from vlm_rl.bench import window


def test_it_counts_encodings_and_the_tokens_of_both_sides(tiny, capsys):
    window.main(["--model", tiny("idefics3"), "--turns", "6", "--new-tokens", "2", "--group-size", "2"])
    shown = capsys.readouterr().out
    ours, rows = (
        int(count.replace(",", "")) for count in re.search(r"computed (\S+) tokens, and (\S+)", shown).groups()
    )
    assert "11 screenshots were encoded 11 times" in shown and rows > 2 * ours
