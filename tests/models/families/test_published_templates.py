"""Under the chat templates that models are published with, our tokens are those of the model's own processor."""

import json
import shutil
from functools import cache
from itertools import groupby

import pytest
from transformers import AutoTokenizer

from tests.helpers import ask, colour_overrides, mixed_rows, noise, train_colours
from tests.reference import load_processor
from tests.screens import windowed
from vlm_rl.config import compose
from vlm_rl.errors import BadRow, UserError
from vlm_rl.models.context import Context
from vlm_rl.models.families.chat import OWN_REPLY
from vlm_rl.models.loading import ModelLoader
from vlm_rl.settings import ModelSettings
from vlm_rl.testing.random_models import PUBLISHED_TEMPLATES
from vlm_rl.types import TOOL_CALLS, TOOL_RESULT, TOOLS, Message, Prompt, Reply, images_in

pytest.importorskip("trl")

THINKING = ["qwen3_5_think", "qwen3_5_nothink", "qwen3_6", "qwen3_8"]
CASES = [(name, None) for name in PUBLISHED_TEMPLATES] + [(name, on) for name in THINKING for on in (True, False)]
SCHEMA = {"name": "zoom", "description": "Look closer.", "parameters": {"type": "object", "properties": {}}}
TOOL = {"type": "function", "function": SCHEMA}
QUESTION, THOUGHT = ask(noise(64, 64), "How many?"), "<think>Half of 8.</think> 4"


def as_dict(message, **more):
    content = []
    for is_text, run in groupby(message.content, lambda part: isinstance(part, str)):
        parts = list(run)
        content += [{"type": "text", "text": "".join(parts)}] if is_text else [{"type": "image"}] * len(parts)
    return {"role": message.role, "content": content, **more}


def said(text):
    return Message("assistant", (text,))


class Model:
    def __init__(self, folder, thinking=None, **more):
        self.arguments = more | ({} if thinking is None else {"enable_thinking": thinking})
        self.family = ModelLoader(ModelSettings(path=str(folder), chat_template_kwargs=self.arguments)).family
        self.processor = load_processor(str(folder))
        self.decode = self.processor.tokenizer.decode
        self.thinks = self.text([as_dict(*ask("?"))]).endswith("<think>\n")

    def text(self, conversation, prompt=True, **options):
        return self.processor.apply_chat_template(
            conversation, add_generation_prompt=prompt, **options, **self.arguments
        )

    def tokens(self, text, messages=()):
        images, bos = list(images_in(messages)), self.processor.tokenizer.bos_token
        add_bos = not (bos and text.startswith(bos))
        inputs = self.processor(text=[text], images=[images] if images else None, add_special_tokens=add_bos)
        return tuple(map(int, inputs["input_ids"][0]))

    def prompt(self, messages):
        return self.tokens(self.text(list(map(as_dict, messages))), messages)


@pytest.fixture(scope="module")
def model_of(tiny):
    @cache
    def model_of(name, thinking=None, **more):
        return Model(tiny(PUBLISHED_TEMPLATES[name], chat_template=name), thinking, **more)

    return model_of


@pytest.mark.parametrize(("name", "thinking"), CASES)
def test_prompts(model_of, name, thinking):
    model = model_of(name, thinking)
    histories = [(*QUESTION, said(reply), *ask(noise(40, 90), "And now?")) for reply in ("4", THOUGHT)]
    for row in (*mixed_rows(), *histories):
        assert model.family.render(row).token_ids == model.prompt(row)
    assert model.thinks == (name in THINKING and name != "qwen3_5_nothink" if thinking is None else thinking)


@pytest.mark.parametrize(("name", "thinking"), CASES)
def test_demonstrations(model_of, name, thinking):
    model = model_of(name, thinking)
    replies = {"4": as_dict(said("4")), "São Paulo.\nNo more.": as_dict(said("São Paulo.\nNo more."))}
    if model.thinks:
        replies = {THOUGHT: as_dict(said(" 4"), reasoning_content="Half of 8.")}
    elif name not in THINKING:
        replies[THOUGHT] = as_dict(said(THOUGHT))
    elif thinking is False:
        replies[THOUGHT] = as_dict(said("4"))
    for text, message in replies.items():
        ours = model.family.render(QUESTION).token_ids + model.family.render_reply(text)
        theirs = model.tokens(model.text([as_dict(*QUESTION), message], prompt=False), QUESTION)
        assert ours == theirs[: len(ours)] and not model.decode(theirs[len(ours) :]).strip()


@pytest.mark.parametrize("name", THINKING)
def test_a_demonstration_without_a_thought_closes_the_one_that_the_prompt_opens(model_of, name):
    """The prompt's newline and the reply's stay two tokens, as they do when the model samples."""
    model = model_of(name, True)
    ours = model.family.render(ask("?")).token_ids + model.family.render_reply("4")
    assert model.decode(ours) + "\n" == model.text([as_dict(*ask("?")), as_dict(said("4"))], prompt=False)


def test_a_thought_is_not_dropped_because_of_a_templates_default(model_of):
    family = model_of("qwen3_5_nothink").family
    with pytest.raises(UserError, match="enable_thinking=true"):
        family.render_reply(THOUGHT)
    assert family.render_reply("<think></think>4") == family.render_reply("4")


@pytest.mark.parametrize(("name", "thinking"), CASES)
def test_tool_turns(model_of, name, thinking):
    model, image = model_of(name, thinking), noise(48, 64, 1)
    family, results = model.family, (Message(TOOL_RESULT, ("A cat.", image)), Message(TOOL_RESULT, ("A dog.",)))
    opening = (Message(TOOLS, (json.dumps(TOOL),)), *QUESTION)
    assert family.chat.tools.is_native == name.startswith("qwen3")
    if family.chat.tools.is_native:
        call = '<tool_call>\n{"name": "zoom", "arguments": {"side": "left"}}\n</tool_call>'
        if name in THINKING:
            call = "<tool_call>\n<function=zoom>\n<parameter=side>\nleft\n</parameter>\n</function>\n</tool_call>"
        calls = [{"type": "function", "function": {"name": "zoom", "arguments": {"side": "left"}}}]
        reply = {"role": "assistant", "content": "", "tool_calls": calls, "reasoning_content": "Look." * model.thinks}
        conversation = [as_dict(*QUESTION), reply, *(as_dict(one) | {"role": "tool"} for one in results)]
        call, text = "<think>Look.</think>" * model.thinks + call, model.text(conversation, tools=[TOOL])
        if not model.thinks:  # a call that an agent sends, and that the model did not sample
            sent = (*opening, said(""), Message(TOOL_CALLS, (json.dumps(calls[0]["function"]),)), *results)
            assert family.render(sent).token_ids == model.tokens(text, sent)
    else:  # we write the tools into the messages, and the template does the rest
        call = '<tool_call>{"name": "zoom"}</tool_call>'
        text = model.text(list(map(as_dict, family.chat.tools.lowered((*opening, said(call), *results))[0])))
    before = family.render(opening).token_ids + family.render_reply(call)
    assert before + family.render_next(before[-1], results).token_ids == model.tokens(text, (*QUESTION, *results))


@pytest.mark.parametrize(
    ("name", "thinking", "more"),
    [(*case, {}) for case in CASES]
    + [("qwen3_6", True, {"preserve_thinking": True}), ("qwen3_8", True, {"preserve_thinking": False})],
)
def test_each_turns_context_is_the_one_that_a_served_model_gets(model_of, name, thinking, more):
    model, conversation, shown = model_of(name, thinking, **more), [as_dict(*QUESTION)], QUESTION
    family, image = model.family, noise(48, 64, 1)
    result = (Message(TOOL_RESULT, ("A cat.", image)),)
    [context] = Context.of_group(family, [family.render(QUESTION)])
    for turn, messages in enumerate([ask(image, "And now?"), result, result, ask("Sure?"), ask(image), result]):
        token_ids = family.render_reply(f"<think>Thought {turn}.</think>" * model.thinks + f"Answer {turn}.")
        reply, before = Reply(family.chat.reply_text(token_ids[:-1]), token_ids), context.prompt + context.history
        context.advance(reply, messages)
        conversation.append(as_dict(said(f"Answer {turn}."), reasoning_content=f"Thought {turn}." * model.thinks))
        conversation += map(as_dict, family.chat.tools.lowered(messages)[0])
        ours, shown = context.prompt + context.history, shown + messages
        assert ours.token_ids == model.tokens(model.text(conversation), shown), turn
        assert ours == (before + Prompt(token_ids)).without_last(context.dropped) + context.observation
        assert len(ours.images) == len(images_in(shown))


@pytest.mark.parametrize("name", PUBLISHED_TEMPLATES)
def test_a_context_that_images_have_left_is_the_templates_own(model_of, name):
    model, later = model_of(name, None), ()
    family, (a, b, c) = model.family, (noise(48, 64, seed) for seed in range(3))
    [context] = Context.of_group(family, [family.render(QUESTION)], keep_images=2)
    tool = (Message(TOOL_RESULT, ("A cat.", b)),)
    for turn, messages in enumerate([ask(a, "And now?"), tool, ask(c), tool, ask("Or", a, "and", c, b), ask(a)]):
        token_ids = family.render_reply(f"<think>Thought {turn}.</think>" * model.thinks + f"Answer {turn}.")
        reply, before = Reply(family.chat.reply_text(token_ids[:-1]), token_ids), context.prompt + context.history
        context.advance(reply, messages)
        later += (Message(OWN_REPLY, (reply.text,)), *messages)
        ours = context.prompt + context.history
        assert ours == family.render(QUESTION + windowed(later, 2)), turn
        assert ours == (before + Prompt(token_ids)).without_last(context.dropped) + context.observation


def test_quoted_control_tokens_keep_their_places_when_earlier_thinking_is_stripped(model_of):
    family = model_of("qwen3_5_think").family
    row = (*ask("?"), said("<think>Not <|image_pad|>.</think>Yes."), *ask("Is <|im_end|> a token?"))
    text = family.chat.decode(family.render(row).token_ids)
    assert "Is <|im_end|> a token?" in text and "image_pad" not in text


def test_text_that_a_published_template_drops_is_still_refused(model_of):
    with pytest.raises(BadRow, match="leaves out 'Lost'"):
        model_of("qwen3_vl").family.render((*ask("?"), said("<think>a</think>b"), Message("system", ("Lost",))))


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("internvl", "<ref>the cat</ref><box>[[1, 2, 3, 4]]</box>"),
        ("qwen2_vl", "<|object_ref_start|>the cat<|object_ref_end|><|box_start|>(1,2),(3,4)<|box_end|>"),
    ],
)
def test_special_tokens_for_boxes_are_part_of_prompts_and_replies(tiny, family, text):
    model = Model(tiny(family))
    assert model.family.render(ask(f"Find {text}")).token_ids == model.prompt(ask(f"Find {text}"))
    *reply, _ = model.family.render_reply(text)
    assert reply == model.processor.tokenizer.encode(text) and model.family.chat.reply_text(reply) == text


def test_special_think_tags_in_a_prompt_are_the_models_own_tokens(tiny, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(folder := shutil.copytree(tiny("qwen2_vl"), tmp_path / "model"))
    tokenizer.add_tokens(["<think>", "</think>"], special_tokens=True)
    tokenizer.save_pretrained(folder)
    model, row = Model(folder), ask("Reason in <think></think>.")
    assert model.family.render(row).token_ids == model.prompt(row)


@pytest.mark.parametrize("recipe", ["vqa_grpo_qwen35_4b", "vqa_grpo_qwen35_35b_a3b"])
def test_recipes_with_short_replies_switch_thinking_off(tiny, recipe):
    folder = tiny("qwen3_5", chat_template="qwen3_5_think")
    family = ModelLoader(compose([f"+recipe={recipe}", f"model.path={folder}", "data.train=rows"]).model).family
    assert family.chat.decode(family.render(ask("?")).token_ids).endswith("<think>\n\n</think>\n\n")


@pytest.mark.parametrize(
    ("name", "argument", "message"),
    [
        ("qwen3_5_think", "enable_thinkng=false", "would be ignored .* name enable_thinking instead"),
        ("qwen3_5_think", "enable_thinking=no", "set it to true or false"),
        ("qwen3_vl", "enable_thinking=false", "would be ignored"),
        ("qwen3_8", "reasoning_effort=most", "refuses model.chat_template_kwargs"),
    ],
)
def test_an_argument_that_the_template_would_not_follow_is_refused(tiny, tmp_path, name, argument, message):
    folder = tiny(PUBLISHED_TEMPLATES[name], chat_template=name)
    settings = compose(colour_overrides(folder, tmp_path / "run", f"+model.chat_template_kwargs.{argument}"))
    with pytest.raises(UserError, match=message):
        ModelLoader(settings.model)


def test_a_job_trains_under_a_published_template_with_thinking_off(tiny, tmp_path):
    folder, off = tiny("qwen3_5", chat_template="qwen3_5_think"), "+model.chat_template_kwargs.enable_thinking=false"
    [step] = train_colours(folder, tmp_path / "run", off, "algorithm=grpo", "trainer.total_steps=1")
    assert step["grad_norm"] > 0
    family = ModelLoader(ModelSettings(path=str(tmp_path / "run"))).family
    assert family.render(QUESTION).token_ids == Model(folder, False).prompt(QUESTION)
