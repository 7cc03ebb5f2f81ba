"""Writes a model repository's files, except for the weights, with a small byte-level BPE tokenizer."""

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors

Json = dict[str, Any]

# "Ġ" is the space and "Ċ" the newline. As in real vocabularies, two newlines make one token.
MERGES = [
    (left, right)
    for left, _, right in (
        pair.partition("+")
        for pair in """Ġ+t h+e i+n e+r a+n o+n r+e s+t e+n o+r a+t i+s o+u e+s i+t a+r a+l Ġ+a Ġ+s Ġ+w Ġ+c Ġ+p Ġ+o Ġ+is
        Ġ+in Ġt+he Ġo+f in+g an+d an+t s+er u+ser U+ser s+is sis+t i+m a+g ag+e im+age Ġ+image Ċ+Ċ Ġ+Ġ""".split()  # noqa: SIM905
    )
]
LEARNED_TOKENS = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *(left + right for left, right in MERGES)]


@dataclass(frozen=True)
class Repo:
    tokenizer: Tokenizer
    json_files: dict[str, Json]

    def write(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
        for name, content in self.json_files.items():
            (folder / name).write_text(json.dumps(content, indent=2), encoding="utf-8")


def byte_tokenizer(
    *,
    leading: Sequence[str] = (),
    trailing: Sequence[str] = (),
    unreachable: Sequence[str] = (),
    first_trailing_id: int = 0,
    not_special: Collection[str] = (),
    prepend: str | None = None,
) -> Tokenizer:
    """The order of ids is `leading` control tokens, bytes, merges, filler up to `first_trailing_id`, `trailing`.

    The filler starts with `unreachable`, which no text encodes to.
    """
    tokens = [*leading, *LEARNED_TOKENS, *unreachable]
    tokens += [f"Ġ{number}" for number in range(len(tokens), first_trailing_id)]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, MERGES))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_tokens(
        [AddedToken(token, special=token not in not_special, normalized=False) for token in (*leading, *trailing)]
    )
    if prepend:
        tokenizer.post_processor = processors.TemplateProcessing(
            single=f"{prepend} $A", special_tokens=[(prepend, tokenizer.token_to_id(prepend))]
        )
    return tokenizer


def tokenizer_config(tokenizer: Tokenizer, **settings: Any) -> Json:
    added = {index: token.__getstate__() for index, token in sorted(tokenizer.get_added_tokens_decoder().items())}
    return {"added_tokens_decoder": added, "clean_up_tokenization_spaces": False, **settings}


def padded_vocab_size(tokenizer: Tokenizer) -> int:
    """Return a multiple of 64 that leaves some embedding rows without a token."""
    return (tokenizer.get_vocab_size() // 64 + 1) * 64
