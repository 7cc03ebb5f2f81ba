"""Images behind a loopback server that counts what it is asked for."""

import io
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.helpers import noise
from vlm_rl.data.writer import user_prompt, write_parquet


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        index = int(self.path.strip("/"))
        with self.server.lock:
            self.server.asked[index] += 1
        if index in self.server.missing:
            return self.send_error(404)
        noise(self.server.side, self.server.side, index).save(file := io.BytesIO(), "PNG")
        self.send_response(200)
        self.send_header("Content-Length", str(file.tell()))
        self.end_headers()
        self.wfile.write(file.getvalue())

    def log_message(self, *_): ...


class ImageServer(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, side=56, missing=()):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.side, self.missing, self.asked, self.lock = side, missing, Counter(), threading.Lock()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *_):
        self.stop()

    def stop(self):
        self.shutdown()
        self.server_close()

    def write_rows(self, path, count):
        rows = (
            {
                "prompt": user_prompt("Which?", 1),
                "images": [f"http://127.0.0.1:{self.server_port}/{index}"],
                "reward_model": {"style": "rule", "ground_truth": "ab"[index % 2]},
            }
            for index in range(count)
        )
        write_parquet(rows, path)
        return path
