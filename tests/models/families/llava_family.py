"""A user's own family, as docs/extending.md shows it."""

from vlm_rl.models.families.base import FastFamily
from vlm_rl.types import PromptImage


class Llava(FastFamily):
    def limit_pixels(self, min_pixels, max_pixels):
        pass  # every image is cropped to one size

    def lay_out(self, image):
        vision = self.files.config.vision_config
        side = vision.image_size // vision.patch_size
        return PromptImage(image, grid=(side, side), num_tokens=side * side)

    def image_text(self, image, placeholder):
        return placeholder * image.num_tokens

    def tokenize(self, text, images, opening):
        return [self.files.tokenizer.bos_token_id] * opening + super().tokenize(text, images, opening)

    def encode_images(self, model, images):
        pixels = self.image_processor([one.image for one in images], return_tensors="pt")["pixel_values"]
        features = model.model.get_image_features(pixels.to(model.device, model.dtype)).pooler_output
        return [own[:, None] for own in features]
