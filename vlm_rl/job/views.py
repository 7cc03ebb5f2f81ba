"""Config to views."""

from dataclasses import replace
from functools import partial

from vlm_rl.algorithms.views import View, check_vocabulary, image_changes, within_vocabulary
from vlm_rl.backends.backend import Backend
from vlm_rl.backends.frozen import FrozenModel
from vlm_rl.models.loading import ModelLoader
from vlm_rl.settings import Settings
from vlm_rl.settings.algorithm import REFERENCE, TEACHER


class ViewLoader:
    """Checks every view at once, and loads weights only when asked."""

    def __init__(self, settings: Settings, policy: ModelLoader) -> None:
        self._settings, self._family, self._views = settings, policy.family, settings.algorithm.all_views
        self._policy = policy
        self._changes = image_changes(self._views)
        self.models = {name: self._open(name) for name, view in self._views.items() if view.has_own_model}

    def load_all(self, backend: Backend) -> list[View]:
        return [self.load(name, backend) for name in self._views]

    def load(self, name: str, backend: Backend | None = None) -> View:
        settings, view, change = self._settings, self._views[name], self._changes.get(name)
        if loader := self.models.get(name):
            policy = loader.load_policy(merge_lora=False).requires_grad_(False)
            top_k = min(settings.algorithm.top_k, len(policy.bias)) if name == TEACHER else 0
            model = FrozenModel(policy, settings.backend.max_tokens_per_pack, settings.sampling.temperature, top_k)
            return View(
                name, lambda groups: within_vocabulary(model.score(groups), self._family), loader.family, change
            )
        assert backend
        scorer = partial(backend.score, reference=view.model == REFERENCE)
        return View(name, None if view.gradient else scorer, self._family if change else None, change)

    def _open(self, name: str) -> ModelLoader:
        view, model = self._views[name], self._settings.model
        key = "algorithm.teacher" if name == TEACHER else f"algorithm.views.{name}.model"
        frozen = replace(model.for_inference(), vision_cache_dir=None, quantization=None)  # it is as it was trained
        max_pixels = view.max_pixels or model.max_pixels
        own = replace(frozen, path=str(view.model), revision=None, max_pixels=max_pixels)
        loader = ModelLoader(own, key, like=self._policy)
        check_vocabulary(self._family, loader.family, key)
        return loader
