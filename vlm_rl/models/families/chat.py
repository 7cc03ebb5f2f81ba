"""Messages to text and tokens through a model's own chat template, with users' text kept as text."""

import copy
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from inspect import signature
from itertools import groupby, takewhile
from operator import eq
from typing import Any

from jinja2 import Environment, TemplateError

from vlm_rl.errors import BadRow, UserError
from vlm_rl.models.families.tool_chat import Schemas, ToolChat
from vlm_rl.types import Message, Observation, Video

_QUOTE = "<|vlm_rl_quote|>"
_NUMBERED_QUOTE = re.compile(re.escape(_QUOTE) + r"(\d+);")
_REPLY, _THOUGHT = "VLMRLREPLY", "VLMRLTHOUGHT"
# Special tokens in some models, but part of what is said: thinking, tool calls, and InternVL's and Qwen's boxes.
_MARKUP = re.compile(
    r"</?(think|thinking|reasoning|answer|tool_call|ref|box|quad)>"
    r"|<\|((object_ref|box|quad)_(start|end)|(begin|end)_of_box)\|>"
)
QUESTION = Message("user", ("?",))
OWN_REPLY = "vlm_rl_own_reply"  # the role of a reply that the model sampled. Its thought is parsed as a server does


class Chat:
    def __init__(
        self, tokenizer: Any, template: str, placeholder_ids: Sequence[int], arguments: Mapping[str, Any]
    ) -> None:
        # The other arguments would change nothing, or would replace our own.
        ours = {"messages", *signature(tokenizer.apply_chat_template).parameters}
        self.variables = {value for _, kind, value in Environment().lex(template) if kind == "name"} - ours
        self.arguments = {name: value for name, value in arguments.items() if name in self.variables}
        self.video_part = {"type": "video"}  # what the template is given for one
        self.vocab_size = len(tokenizer)
        # A private copy gains one token, which stands in for any control token that a user's text quotes.
        self.tokenizer = copy.deepcopy(tokenizer)
        self.tokenizer.add_tokens([_QUOTE], special_tokens=True)
        self._quote_id = self.tokenizer.convert_tokens_to_ids(_QUOTE)
        added = self.tokenizer.added_tokens_decoder
        special = {id_ for id_, token in added.items() if token.special and not _MARKUP.fullmatch(token.content)}
        self.control_ids = special | (set(placeholder_ids) & added.keys())
        controls = {added[id_].content for id_ in self.control_ids}
        self.tags = {token.content for token in added.values() if re.fullmatch(r"</?\w+>", token.content)}
        self.tools = ToolChat(self._apply_template, self.tags)
        self._control, self._control_or_tag = _any_of(controls), _any_of(controls | self.tags)
        self._template = template
        try:
            self._asked = self._render((QUESTION,))[0]
        except BadRow as error:
            if self.arguments and isinstance(error.__context__, TemplateError):
                raise UserError(f"the chat template refuses model.chat_template_kwargs: {error.__context__}") from None
            raise
        opened = re.search(r"<think>\s*$", self._asked)
        self._opened = opened[0] if opened else ""  # what the template has begun of every reply

    def opening(self, messages: Observation, tokenize: Callable[[str], list[int]]) -> list[int]:
        """The tokens of a conversation, up to where the model speaks."""
        if not messages:
            raise BadRow("the env's `reset` gave no message: return some text or an image")
        text, quoted = self._render(messages)
        return self._unquote(tokenize(text), quoted)

    def continuation(self, messages: Observation, tokenize: Callable[[str], list[int]]) -> list[int]:
        """The tokens between two replies, starting with the end of the first one's turn."""
        text, quoted = self._render((QUESTION, Message("assistant", (_REPLY,)), *messages))
        return self._unquote(tokenize(text.partition(_REPLY)[2]), quoted)

    def rewrites(self, reply: str, messages: Observation) -> bool:
        """Whether `messages` make the template write the reply before them anew, as when it strips the thinking."""
        if not self.may_rewrite:
            return False
        return self._rewrites("</think>" in reply, messages)

    @cached_property
    def may_rewrite(self) -> bool:
        return any(self._rewrites(thinks, (QUESTION,)) for thinks in (False, True))

    @cached_property
    def unstable_tokens(self) -> int:
        """How many of a prompt's last tokens the template may drop later, such as the tag that opens a thought."""
        later = self.encode(self._render((QUESTION, Message("assistant", (_REPLY,)), QUESTION))[0])
        asked = self.encode(self._asked)
        return len(asked) - sum(takewhile(bool, map(eq, asked, later)))

    def _rewrites(self, thinks: bool, messages: Observation) -> bool:
        reply = f"<think>\n{_THOUGHT}\n</think>\n\n{_REPLY}" if thinks else _REPLY
        text = self._render((QUESTION, Message(OWN_REPLY, (reply,)), *messages))[0]
        return not text.startswith(self._asked.rstrip()) or (thinks and _THOUGHT not in text)

    def reply(self, text: str) -> list[int]:
        """The tokens that the model would sample to say `text`, without the end of its turn."""
        quotes = _Quotes()
        text = quotes.hide(text, self._control)
        thought, answer = _split_thought(text)
        if self._asked.rstrip().endswith("</think>"):
            if thought and self.arguments.get("enable_thinking") is not False:
                raise UserError(
                    "a demonstration thinks, and this model's chat template has thinking off. To train on the thought, "
                    "set +model.chat_template_kwargs.enable_thinking=true; to leave it out, set that to false"
                )
            text, thought = answer, ""
        said = self._as_last_turn(self._own_message(text))
        if said is None or any(part not in said for part in (thought, answer.strip())):
            said = f"{thought}\n</think>\n\n{answer}" if self._opened else text
        said, quoted = quotes.found_in(said)
        return self._unquote(self.encode(said), quoted)

    def _own_message(self, text: str) -> dict[str, Any]:
        if "reasoning_content" not in self.variables or "</think>" not in text:
            return {"role": "assistant", "content": [{"type": "text", "text": text}]}
        thought, answer = _split_thought(text)
        return {"role": "assistant", "reasoning_content": thought, "content": [{"type": "text", "text": answer}]}

    def _as_last_turn(self, message: dict[str, Any]) -> str | None:
        """What the template writes of a reply. None if it does not continue the template's own prompt."""
        question = {"role": "user", "content": [{"type": "text", "text": "?"}]}
        probe = {"role": "assistant", "content": [{"type": "text", "text": _REPLY}]}
        ending = self._apply_template([question, probe], [], add_generation_prompt=False).partition(_REPLY)[2]
        whole = self._apply_template([question, message], [], add_generation_prompt=False)
        return whole.removeprefix(self._asked).removesuffix(ending) if whole.startswith(self._asked) else None

    def reply_text(self, token_ids: Sequence[int]) -> str:
        """With the opening think tag, if that was the template's, so that unfinished thinking looks it."""
        text = self.decode(token_ids)
        return (text if text.lstrip().startswith("<think>") else self._opened + text).strip()

    def reply_keeping(self, text: str, token_ids: Sequence[int]) -> list[int]:
        """For a reply that was cut or added to: `token_ids` as far as they spell `text`, and then the rest of it."""
        for count in range(len(token_ids), 0, -1):
            decoded = self.decode(kept := token_ids[:count])
            said = self.reply_text(kept) + decoded[len(decoded.rstrip()) :]
            if kept[-1] not in self.control_ids and text.startswith(said):
                quotes = _Quotes()
                rest, quoted = quotes.found_in(quotes.hide(text.removeprefix(said), self._control))
                return [*kept, *self._unquote(self.encode(rest), quoted)]
        return self.reply(text)

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def decode(self, token_ids: Sequence[int]) -> str:
        return self.tokenizer.decode([id_ for id_ in token_ids if id_ not in self.control_ids])

    def _render(self, messages: Observation) -> tuple[str, list[str]]:
        messages, tools = self.tools.lowered(messages)
        if token := self._control.search(str(tools)):
            raise UserError(f"a tool's description holds {token[0]}, which is a control token of this model: remove it")
        quotes, conversation = _Quotes(), list[dict[str, Any]]()
        for message in messages:
            content: list[dict[str, str]] = []
            # A tool's result could otherwise close the tags that the template puts around it.
            tokens = self._control_or_tag if message.role == "tool" else self._control
            # Neighbouring texts are joined first: together they could spell a control token.
            for is_text, parts in groupby(message.content or ("",), lambda part: isinstance(part, str)):
                if is_text:
                    content.append({"type": "text", "text": quotes.hide("".join(map(str, parts)), tokens)})
                else:
                    content += [self.video_part if isinstance(part, Video) else {"type": "image"} for part in parts]
            if self._control.search(message.role):
                raise BadRow(f"{message.role!r} is not a role: use system, user or assistant")
            is_own = message.role == OWN_REPLY
            conversation.append(
                self._own_message(content[0]["text"]) if is_own else {"role": message.role, "content": content}
            )
        try:
            text = self._apply_template(conversation, tools)
        except TemplateError as error:
            raise BadRow(f"the model's chat template refuses these messages ({error}): change them to suit") from None
        except (TypeError, AttributeError) as error:
            raise UserError(
                f"the chat template of {self.tokenizer.name_or_path} takes no images ({error}): put the base model's "
                "chat_template.json or chat_template.jinja there, as its processor's `save_pretrained` does"
            ) from None
        if lost := next((part for part in _must_be_shown(conversation) if part not in text), None):
            raise BadRow(f"the model's chat template leaves out {lost!r:.60}: move it to a user message")
        return quotes.found_in(text)

    def _apply_template(
        self, conversation: list[dict[str, Any]], tools: Schemas, add_generation_prompt: bool = True
    ) -> str:
        return self.tokenizer.apply_chat_template(
            conversation,
            tools=tools or None,
            chat_template=self._template,
            tokenize=False,
            add_generation_prompt=add_generation_prompt,
            **self.arguments,
        )

    def _unquote(self, token_ids: list[int], quoted: list[str]) -> list[int]:
        if not quoted:
            return token_ids
        # Cut after its first character, a control token is two pieces of ordinary text.
        spelled = iter(self.encode(name[0]) + self.encode(name[1:]) for name in quoted)
        return [id_ for token in token_ids for id_ in (next(spelled) if token == self._quote_id else [token])]


class _Quotes:
    """The tokens that texts quote. They are numbered, since a template may drop or move the text around one."""

    def __init__(self) -> None:
        self._names: list[str] = []

    def hide(self, text: str, tokens: re.Pattern[str]) -> str:
        def numbered(token: re.Match[str]) -> str:
            self._names.append(token[0])
            return f"{_QUOTE}{len(self._names) - 1};"

        return tokens.sub(numbered, text)

    def found_in(self, rendered: str) -> tuple[str, list[str]]:
        """The text without the numbers, and the token that each stand-in in it quotes."""
        names = [self._names[int(number)] for number in _NUMBERED_QUOTE.findall(rendered)]
        return _NUMBERED_QUOTE.sub(_QUOTE, rendered), names


def _any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))))


def _split_thought(reply: str) -> tuple[str, str]:
    thought, closed, answer = reply.rpartition("</think>")
    return (thought.strip().removeprefix("<think>").strip(), answer.lstrip("\n")) if closed else ("", reply)


def _must_be_shown(conversation: Iterable[Mapping[str, Any]]) -> Iterator[str]:
    """Every text but the thinking of earlier replies, which a model whose template strips it is never served."""
    for turn in conversation:
        texts = [part["text"] for part in turn["content"] if "text" in part]
        if turn["role"] == "assistant" and "</think>" in (whole := "".join(texts)):
            texts = [_split_thought(whole)[1]]
        yield from map(str.strip, texts)
