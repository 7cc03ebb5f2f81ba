"""The trainer's weights in the names that SGLang loads."""

from vlm_rl.rollout.server.weights import WeightBuckets


class ServedWeights(WeightBuckets):
    def _served_name(self, name: str) -> str:
        """The spelling of Qwen2-VL's checkpoints, which every Qwen takes. An unknown name would be skipped silently."""
        return super()._served_name(name).replace("model.visual.", "visual.").replace(".language_model.", ".")
