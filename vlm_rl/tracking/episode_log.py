"""A run's training episodes. Each rank writes those that it rolled out."""

from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from vlm_rl.tracking.episodes import EpisodeTable, episode_rows, step_file, thumbnails_of, write_thumbnails
from vlm_rl.types import Rollouts


@dataclass(frozen=True, slots=True)
class EpisodeLog:
    run: Path
    total_steps: int
    thumbnail_interval: int
    may_end_early: bool = False  # then the interval starts at 1, and grows with the steps

    def write(self, step: int, groups: Rollouts) -> None:
        """A file for each run of consecutive slots, so that the folder reads in one order with any number of ranks."""
        by_slot, advantages = groups.by_slot, groups.advantages
        for _, run in groupby(enumerate(sorted(by_slot)), lambda pair: pair[1] - pair[0]):
            slots, table = [slot for _, slot in run], EpisodeTable()
            table.add([row for slot in slots for row in episode_rows(by_slot[slot], slot, advantages.get(slot, ()))])
            labels = [f"slot_{slots[0]:06d}"] if slots[0] else []
            table.write(step_file(self.run / "episodes", step, *labels), step)
        if self.has_thumbnails(step):
            write_thumbnails(self.run, thumbnails_of(by_slot.values()))

    def has_thumbnails(self, step: int) -> bool:
        doubling = 1 << (step // 10).bit_length()  # five steps each time that the run's length doubles
        interval = min(self.thumbnail_interval, doubling) if self.may_end_early else self.thumbnail_interval
        return step in (1, self.total_steps) or step % interval == 0
