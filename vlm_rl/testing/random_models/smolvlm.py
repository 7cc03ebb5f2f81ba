"""SmolVLM (model type idefics3) and SmolVLM2 (smolvlm), in the layout of their Instruct repositories."""

from vlm_rl.testing.random_models.repo import Json, Repo, byte_tokenizer, padded_vocab_size, tokenizer_config

LEADING_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
TRAILING_TOKENS = [
    "<global-img>",
    *(f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)),
    "<fake_token_around_image>",
    "<image>",
    *(f"<|reserved_special_token_{number}|>" for number in range(88)),
    "<end_of_utterance>",
]
REAL_FIRST_TRAILING_ID = 49152

TEMPLATE = r"""<|im_start|>
{%- for message in messages %}
    {%- set parts = [{'type': 'text', 'text': message.content}] if message.content is string else message.content %}
    {{- message.role | capitalize }}:{{ '' if parts[0].type == 'image' else ' ' }}
    {%- for part in parts %}{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}
    {{- '<end_of_utterance>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}Assistant:{% endif %}"""


def smolvlm(
    model_type: str, text: Json, vision: Json, *, scale_factor: int, longest_edge: int, first_trailing_id: int = 0
) -> Repo:
    is_2 = model_type == "smolvlm"
    prefix = "SmolVLM" if is_2 else "Idefics3"
    tokenizer = byte_tokenizer(leading=LEADING_TOKENS, trailing=TRAILING_TOKENS, first_trailing_id=first_trailing_id)
    text = {
        "model_type": "llama",
        "vocab_size": padded_vocab_size(tokenizer),
        "eos_token_id": 2,  # <|im_end|>, which never ends a turn
        "pad_token_id": 2,
        "max_position_embeddings": 8192,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e5,
        "tie_word_embeddings": False,
        **text,
    }
    named_tokens = {
        "image_token": "<image>",
        "fake_image_token": "<fake_token_around_image>",
        "global_image_token": "<global-img>",
        "end_of_utterance_token": "<end_of_utterance>",
    }
    files: dict[str, Json] = {
        "config.json": {
            "architectures": [f"{prefix}ForConditionalGeneration"],
            "model_type": model_type,
            "image_token_id": tokenizer.token_to_id("<image>"),
            "scale_factor": scale_factor,
            "tie_word_embeddings": text["tie_word_embeddings"],
            "use_cache": not is_2,
            "text_config": text,
            "vision_config": vision,
        },
        "chat_template.json": {"chat_template": TEMPLATE},
        "tokenizer_config.json": tokenizer_config(
            tokenizer,
            tokenizer_class="GPT2Tokenizer",
            chat_template=TEMPLATE,
            additional_special_tokens=["<fake_token_around_image>", "<image>", "<end_of_utterance>"],
            extra_special_tokens=named_tokens if is_2 else {},
            bos_token="<|im_start|>",
            eos_token="<end_of_utterance>",
            pad_token="<|im_end|>",
            unk_token="<|endoftext|>",
            truncation_side="left",
        ),
        "preprocessor_config.json": {
            "image_processor_type": f"{prefix}ImageProcessor",
            "processor_class": f"{prefix}Processor",
            "do_image_splitting": True,
            "size": {"longest_edge": longest_edge},
            "max_image_size": {"longest_edge": vision["image_size"]},
            "resample": 1,
            "image_mean": [0.5] * 3,
            "image_std": [0.5] * 3,
        },
        "processor_config.json": {
            "processor_class": f"{prefix}Processor",
            "image_seq_len": (vision["image_size"] // vision["patch_size"] // scale_factor) ** 2,
        },
        "generation_config.json": {
            "bos_token_id": 0,
            "pad_token_id": 2,
            "eos_token_id": tokenizer.token_to_id("<end_of_utterance>"),
        },
    }
    if is_2:
        video_size = {"longest_edge": vision["image_size"]}
        files["preprocessor_config.json"]["video_sampling"] = {"fps": 1, "max_frames": 64, "video_size": video_size}
    return Repo(tokenizer, files)
