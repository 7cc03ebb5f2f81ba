"""Run by every interpreter that the tests start. Collecting garbage would be a quarter of importing the libraries."""

import gc

gc.set_threshold(100_000)
