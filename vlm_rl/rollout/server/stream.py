"""A stream for an engine whose servers batch for themselves: each request goes out as it comes."""

from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import partial

from vlm_rl.rollout.engine import Completion, Generate, Stream, Tickets
from vlm_rl.utils.routines import Workers


class ServerStream(Stream):
    def __init__(self, generate: Generate, in_flight: int) -> None:
        """`generate` is called from `in_flight` threads."""
        super().__init__(generate)
        self._workers = Workers(in_flight)
        self._sent: list[Future[list[list[Completion]]]] = []

    def work(self, is_wanted: Callable[[], bool] = bool) -> bool:
        for request, tickets in self._take():
            self._sent.append(self._workers.submit(partial(self._generate, [request])))
            self._sent[-1].add_done_callback(partial(_hand_out, tickets))
        return False

    def abort(self) -> None:
        self._workers.close()
        wait(self._sent)  # so that the other servers are idle when weights come


def _hand_out(tickets: Tickets, sent: Future[list[list[Completion]]]) -> None:
    for place, ticket in enumerate(tickets):
        if error := sent.exception():
            ticket.set_exception(error)
        else:
            ticket.set_result(sent.result()[0][place])
