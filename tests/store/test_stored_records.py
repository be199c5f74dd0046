import json

import pytest

from rftkit.store.stored_records import alarm_of, eval_from


@pytest.mark.parametrize(
    ("warning", "code", "count"),
    [
        ("12 rollouts failed with timeout (a, b, c, ...): Still running: 3 s.", "timeout", 12),
        ("The judge left 2 groups unscored: it said: no", "unscored", 2),
        ("Replies are cut off: 6 of 8 (75%) ran out of tokens.", "truncated_rate", 6),
        ("Entropy is collapsing: it fell from 2.00 to 0.10.", "entropy_collapse", 1),
        ("Something else: entirely", "other", 1),
    ],
)
def test_a_sentence_gets_its_code_and_keeps_its_words(warning, code, count):
    alarm = alarm_of(warning)
    assert (alarm.code, alarm.count, str(alarm)) == (code, count, warning)


def test_what_an_older_validation_lost_is_worked_out_from_its_ranking():
    record = {"step": 1, "policy_step": 1, "reward_mean": 1, "pass_at_1": 1, "tasks": 10}
    ranking = {"finished": 1, "missed": 0, "earned": 1, "floor": 0}
    assert eval_from(json.dumps({**record, "ranking": ranking})).lost == 9
