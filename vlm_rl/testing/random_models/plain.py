"""LLaVA-1.5, which stands for the models that train on the plain path, and Gemma 3."""

from vlm_rl.testing.random_models.repo import Json, Repo, byte_tokenizer, padded_vocab_size, tokenizer_config

# Images move to the front of their message, string content is dropped, and nothing marks the end of a turn.
LLAVA_TEMPLATE = r"""
{%- for message in messages %}
    {%- if message.role != 'system' %}{{ message.role | upper }}: {% endif %}
    {%- for part in message.content if part.type == 'image' %}{{ '<image>\n' }}{% endfor %}
    {%- for part in message.content if part.type == 'text' %}{{ part.text }} {% endfor %}
{%- endfor %}
{%- if add_generation_prompt %}ASSISTANT:{% endif %}"""

# The system prompt joins the first user turn, and text is trimmed.
GEMMA3_TEMPLATE = r"""<bos>
{%- set system = messages[0].content if messages[0].role == 'system' else none %}
{%- for message in (messages if system is none else messages[1:]) %}
    {%- if (message.role == 'user') != (loop.index is odd) %}
        {{- raise_exception('User and assistant turns must alternate, starting with the user.') }}
    {%- endif %}
    {{- '<start_of_turn>' + ('model' if message.role == 'assistant' else message.role) + '\n' }}
    {%- if loop.first and system is not none %}
        {{- (system if system is string else system[0].text) + '\n\n' }}
    {%- endif %}
    {%- set parts = [{'type': 'text', 'text': message.content}] if message.content is string else message.content %}
    {%- for part in parts %}{{ '<start_of_image>' if part.type == 'image' else part.text | trim }}{% endfor %}
    {{- '<end_of_turn>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<start_of_turn>model\n' }}{% endif %}"""


def llava(text: Json, vision: Json) -> Repo:
    tokenizer = byte_tokenizer(leading=["<unk>", "<s>", "</s>"], trailing=["<image>", "<pad>"], prepend="<s>")
    side = vision["image_size"]
    files: dict[str, Json] = {
        "config.json": {
            "architectures": ["LlavaForConditionalGeneration"],
            "model_type": "llava",
            "image_token_index": tokenizer.token_to_id("<image>"),
            "pad_token_id": tokenizer.token_to_id("<pad>"),
            "tie_word_embeddings": text.get("tie_word_embeddings", False),
            "text_config": {"model_type": "llama", "vocab_size": padded_vocab_size(tokenizer), **text},
            "vision_config": {"model_type": "clip_vision_model", **vision},
        },
        "chat_template.json": {"chat_template": LLAVA_TEMPLATE},  # the tokenizer has none
        "tokenizer_config.json": tokenizer_config(
            tokenizer,
            tokenizer_class="PreTrainedTokenizerFast",
            extra_special_tokens={"image_token": "<image>"},
            bos_token="<s>",
            eos_token="</s>",
            pad_token="<pad>",
            unk_token="<unk>",
            padding_side="left",
        ),
        "preprocessor_config.json": {
            "image_processor_type": "CLIPImageProcessor",
            "processor_class": "LlavaProcessor",
            "size": {"shortest_edge": side},
            "crop_size": {"height": side, "width": side},
        },
        "processor_config.json": {
            "processor_class": "LlavaProcessor",
            "patch_size": vision["patch_size"],
            "num_additional_image_tokens": 1,
            "vision_feature_select_strategy": "default",
        },
        "generation_config.json": {
            "bos_token_id": 1,
            "eos_token_id": 2,
            "pad_token_id": tokenizer.token_to_id("<pad>"),
        },
    }
    return Repo(tokenizer, files)


def gemma3(text: Json, vision: Json, *, tokens_per_image: int, first_trailing_id: int = 0) -> Repo:
    image_tokens = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    tokenizer = byte_tokenizer(
        leading=["<pad>", "<eos>", "<bos>", "<unk>", "<start_of_turn>", "<end_of_turn>"],
        trailing=list(image_tokens.values()),
        unreachable=["\n" * count for count in range(1, 5)],  # vLLM looks them up when it starts
        first_trailing_id=first_trailing_id,
        prepend="<bos>",  # and the template writes one too
    )
    eos_ids = [tokenizer.token_to_id("<eos>"), tokenizer.token_to_id("<end_of_turn>")]
    files: dict[str, Json] = {
        "config.json": {
            "architectures": ["Gemma3ForConditionalGeneration"],
            "model_type": "gemma3",
            **{f"{name}_index": tokenizer.token_to_id(token) for name, token in image_tokens.items()},
            "eos_token_id": eos_ids,
            "mm_tokens_per_image": tokens_per_image,
            "tie_word_embeddings": text.get("tie_word_embeddings", True),
            "text_config": {"model_type": "gemma3_text", "vocab_size": padded_vocab_size(tokenizer), **text},
            "vision_config": {"model_type": "siglip_vision_model", "vision_use_head": False, **vision},
        },
        "chat_template.json": {"chat_template": GEMMA3_TEMPLATE},
        "tokenizer_config.json": tokenizer_config(
            tokenizer,
            tokenizer_class="PreTrainedTokenizerFast",
            chat_template=GEMMA3_TEMPLATE,
            extra_special_tokens=image_tokens,
            bos_token="<bos>",
            eos_token="<eos>",
            pad_token="<pad>",
            unk_token="<unk>",
            padding_side="left",
        ),
        "preprocessor_config.json": {
            "image_processor_type": "Gemma3ImageProcessor",
            "processor_class": "Gemma3Processor",
            "size": {"height": vision["image_size"], "width": vision["image_size"]},
            "image_mean": [0.5] * 3,
            "image_std": [0.5] * 3,
        },
        "processor_config.json": {"processor_class": "Gemma3Processor", "image_seq_length": tokens_per_image},
        "generation_config.json": {
            "bos_token_id": 2,
            "pad_token_id": 0,
            "eos_token_id": eos_ids,
            "do_sample": True,
            "top_k": 64,
            "top_p": 0.95,
        },
    }
    return Repo(tokenizer, files)
