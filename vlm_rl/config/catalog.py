"""The recipes and options that a command line can choose from."""

from collections import defaultdict
from pathlib import Path

import yaml

from vlm_rl.errors import UserError
from vlm_rl.utils.paths import shipped_folder


def recipes_in(folder: Path) -> dict[str, Path]:
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def find_recipes(config_dir: str | None) -> dict[str, Path]:
    recipes = recipes_in(shipped_folder("recipes"))
    if config_dir:
        if not Path(config_dir).is_dir():
            raise UserError(f"--config-dir {config_dir} is not a folder")
        recipes |= recipes_in(Path(config_dir)) | recipes_in(Path(config_dir, "recipes"))
    return recipes


def help_text(about: str, config_dir: str | None) -> str:
    """Hydra's own help takes seconds to list the same groups."""
    recipes = find_recipes(config_dir)
    lines = [about, "", "Recipes (+recipe=NAME; your own come from --config-dir DIR):"]
    for name, path in recipes.items():
        try:
            recipe = yaml.safe_load(path.read_bytes()) or {}
        except yaml.YAMLError as error:
            raise UserError(f"{path} is not valid YAML: {error}") from None
        if isinstance(recipe, dict):
            lines.append(f"  {name:<{max(map(len, recipes))}}  {str(recipe.get('about', '')).partition('. ')[0]}")

    options = defaultdict(set)
    for folder in [shipped_folder("conf"), *([Path(config_dir)] if config_dir else [])]:
        for path in folder.glob("*/*.yaml"):
            options[path.parent.name].add(path.stem)
    lines += ["", "Groups (GROUP=OPTION):"]
    lines += [f"  {group}: {', '.join(sorted(options[group]))}" for group in sorted(options.keys() - {"recipes"})]
    lines += ["", "Any key can be set, as in optim.lr=1e-6. --cfg job shows them all, and --hydra-help Hydra's flags."]
    return "\n".join(lines)
