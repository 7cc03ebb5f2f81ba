"""The F1 of a reply's fields. A reply with several JSON objects is scored by its worst."""

from vlm_rl.envs.extract import fields, values
from vlm_rl.envs.extract.parser import objects_in
from vlm_rl.envs.extract.truth import truth_of
from vlm_rl.types import Reply, Task


def f1(reply: Reply, task: Task) -> float:
    """Each field is right or wrong."""
    return _lowest_f1(reply, task, values.are_same)


def similarity(reply: Reply, task: Task) -> float:
    """A field that is nearly right earns partial credit."""
    return _lowest_f1(reply, task, values.similarity)


def _lowest_f1(reply: Reply, task: Task, compare: fields.Compare) -> float:
    truth = fields.fields_of(truth_of(task.row.ground_truth))
    return min((fields.f1(fields.fields_of(one), truth, compare) for one in objects_in(reply.text)), default=0.0)
