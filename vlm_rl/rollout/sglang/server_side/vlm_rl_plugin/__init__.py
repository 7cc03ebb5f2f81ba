"""Models that SGLang lacks. It finds this package beside serve.py."""
