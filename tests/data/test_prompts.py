import json

import pytest

from vlm_rl.data.prompts import build_messages
from vlm_rl.errors import BadRow
from vlm_rl.types import Message

MESSAGES = [{"role": "System", "content": "Be brief."}, {"role": "User", "content": "Why?"}]


@pytest.mark.parametrize("prompt", [MESSAGES, json.dumps(MESSAGES, indent=1)])
def test_messages_may_be_json_and_roles_have_any_case(prompt):
    assert build_messages(prompt, None, None) == (Message("system", ("Be brief.",)), Message("user", ("Why?",)))


def test_printed_messages_are_not_taken_for_a_question():
    with pytest.raises(BadRow, match="store the list itself"):
        build_messages(str(MESSAGES), None, None)
    question = f"{json.dumps(MESSAGES)} Is this valid JSON?"
    assert build_messages(question, None, None) == (Message("user", (question,)),)
