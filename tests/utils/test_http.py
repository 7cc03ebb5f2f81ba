from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

from vlm_rl.utils import http


def test_threads_that_ask_at_once_share_one_client():
    http._client.cache_clear()
    together = Barrier(8)

    def ask(_):
        together.wait()
        return http.http_client()

    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(ask, range(8)))) == 1
