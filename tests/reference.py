"""The oracle: plain transformers, with its own processor, on one unpadded row. It uses none of our model code."""

import json
from copy import deepcopy
from functools import cache
from pathlib import Path

import torch
import transformers
from transformers import AutoModelForImageTextToText, AutoProcessor, AutoTokenizer
from transformers.models.got_ocr2.image_processing_pil_got_ocr2 import GotOcr2ImageProcessorPil
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
from transformers.models.internvl.processing_internvl import InternVLProcessor
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil
from transformers.processing_utils import ProcessorMixin

from vlm_rl.types import images_in

QWEN_PROCESSORS = {
    "qwen2_vl": "qwen2_vl.processing_qwen2_vl.Qwen2VLProcessor",
    "qwen2_5_vl": "qwen2_5_vl.processing_qwen2_5_vl.Qwen2_5_VLProcessor",
    "qwen3_vl": "qwen3_vl.processing_qwen3_vl.Qwen3VLProcessor",
    "qwen3_vl_moe": "qwen3_vl.processing_qwen3_vl.Qwen3VLProcessor",
    "qwen3_5": "qwen3_vl.processing_qwen3_vl.Qwen3VLProcessor",
    "qwen3_5_moe": "qwen3_vl.processing_qwen3_vl.Qwen3VLProcessor",
}


@cache
def load_processor(folder):
    """transformers' own processor, without the video half, which needs torchvision."""
    from pydoc import locate
    from unittest.mock import patch

    model_type = json.loads(Path(folder, "config.json").read_text())["model_type"]
    if model_type not in (*QWEN_PROCESSORS, "idefics3", "smolvlm", "internvl"):
        return AutoProcessor.from_pretrained(folder)
    stored = ProcessorMixin.get_processor_dict(folder)[0]
    parts = {"tokenizer": AutoTokenizer.from_pretrained(folder), "chat_template": stored["chat_template"]}
    with patch.object(ProcessorMixin, "check_argument_for_proper_class"):
        if model_type in QWEN_PROCESSORS:
            processor = locate(f"transformers.models.{QWEN_PROCESSORS[model_type]}")
            return processor(image_processor=Qwen2VLImageProcessorPil.from_pretrained(folder), **parts)
        if model_type == "internvl":
            images = GotOcr2ImageProcessorPil.from_pretrained(folder)
            return InternVLProcessor(images, image_seq_length=stored["image_seq_length"], **parts)
        images = Idefics3ImageProcessorPil.from_pretrained(folder)
        return transformers.Idefics3Processor(images, image_seq_len=stored["image_seq_len"], **parts)


class Reference:
    def __init__(self, folder, model=None, device="cpu"):
        self.processor = load_processor(str(folder))
        self.model = (
            (model or AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)).to(device).eval()
        )
        self.config = self.model.config
        self._last = None, None

    def inputs(self, messages):
        """The processor runs once for a row's replies, which are scored one after another."""
        if tuple(messages) is not self._last[0]:
            self._last = tuple(messages), self._processed(messages)
        return deepcopy(self._last[1])

    def _processed(self, messages):
        conversation = [
            {
                "role": message.role,
                "content": [
                    {"type": "text", "text": p} if isinstance(p, str) else {"type": "image"} for p in message.content
                ],
            }
            for message in messages
        ]
        text = self.processor.apply_chat_template(conversation, add_generation_prompt=True)
        images, bos = list(images_in(messages)), self.processor.tokenizer.bos_token
        return self.processor(
            text=[text],
            images=[images] if images else None,
            add_special_tokens=not (bos and text.startswith(bos)),
            return_tensors="pt",
        )

    def log_softmax(self, messages, token_ids, temperature=1.0):
        """[tokens, vocabulary] for a whole row, which holds the images of `messages`."""
        inputs, ids = self.inputs(messages), torch.tensor([list(token_ids)])
        inputs.update(input_ids=ids, attention_mask=torch.ones_like(ids))
        for key in {"token_type_ids", "mm_token_type_ids"} & inputs.keys():
            inputs[key] = (ids == self.config.image_token_id).long()
        logits = self.model(**inputs.to(self.model.device), use_cache=False).logits[0] / temperature
        banned = torch.arange(logits.shape[1], device=logits.device) >= len(self.processor.tokenizer)
        banned[[self.config.image_token_id, getattr(self.config, "video_token_id", self.config.image_token_id)]] = True
        return logits.masked_fill(banned, -1e9).log_softmax(-1)

    def scores(self, messages, reply, temperature=1.0):
        """The log-probs of a single reply's tokens, and the entropy at each."""
        prompt = self.inputs(messages)["input_ids"][0].tolist()
        log_p = self.log_softmax(messages, [*prompt, *reply], temperature)[len(prompt) - 1 : -1]
        return log_p[range(len(reply)), list(reply)], -(log_p.exp() * log_p).sum(-1)

    @torch.no_grad()
    def greedy(self, messages, max_new_tokens):
        row, reply = self.inputs(messages)["input_ids"][0].tolist(), []
        stops = self.model.generation_config.eos_token_id
        while len(reply) < max_new_tokens and not (
            reply and reply[-1] in (stops if isinstance(stops, list) else [stops])
        ):
            reply.append(int(self.log_softmax(messages, row + reply)[-1].argmax()))
        return reply
