"""Makes `vlm_rl.data_prep` import in a checkout. A wheel has the folder itself in this file's place."""

from vlm_rl.utils.paths import shipped_folder

__path__ = [str(shipped_folder("data_prep"))]
