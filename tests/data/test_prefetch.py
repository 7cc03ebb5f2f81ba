import threading
import time

from vlm_rl.data.prefetch import Prefetcher


def test_closing_waits_for_what_the_workers_hold_open():
    """A thread that closes a parquet file while the interpreter ends aborts the process."""
    own, closed = threading.local(), []

    class File:
        def __del__(self):
            time.sleep(0.05)
            closed.append(True)

    def load(index):
        own.file = File()
        return index

    prefetcher = Prefetcher(load)
    assert list(prefetcher.take([7])) == [7] and not closed
    prefetcher.close()
    assert closed
