"""Where `sampling.stop` ends a reply. Every engine asks here, so all end it at the same token."""

from collections.abc import Sequence

from vlm_rl.models.families.base import ModelFamily


class StopStrings:
    def __init__(self, strings: Sequence[str], family: ModelFamily) -> None:
        self._strings, self._tokenizer = strings, family.chat.tokenizer
        # A token is at least a byte. The spare ones keep a tokenizer from trimming the string's own leading space.
        self.reach = max((len(string.encode()) for string in strings), default=0) + 2

    def __bool__(self) -> bool:
        return bool(self._strings)

    def end_in(self, token_ids: Sequence[int], checked: int = 0) -> int | None:
        """How many tokens it takes to complete a stop string. None is complete within the first `checked`."""
        start = max(checked - self.reach, 0)
        if not self._strings or not self._holds_one(token_ids[start:]):
            return None
        ends = range(checked + 1, len(token_ids) + 1)
        return next((end for end in ends if self._holds_one(token_ids[max(end - self.reach, 0) : end])), None)

    def ends(self, token_ids: Sequence[int]) -> bool:
        return self.end_in(token_ids, len(token_ids) - 1) is not None

    def _holds_one(self, token_ids: Sequence[int]) -> bool:
        text = self._tokenizer.decode(list(token_ids), clean_up_tokenization_spaces=False)
        return any(string in text for string in self._strings)
