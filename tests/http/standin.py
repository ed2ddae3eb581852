"""A local stand-in for Fastly's and Cloudflare's purge APIs, as their documentation has them."""

import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

TOKEN = "test-token"


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.calls += 1
        status, headers, answer = (
            self.server.replies.pop(0) if self.server.replies else self.purge(body)
        )
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(answer if isinstance(answer, bytes) else json.dumps(answer).encode())

    def purge(self, body):
        if self.headers["Content-Type"] != "application/json":
            return 415, {}, {}
        if self.path == "/service/service/purge":
            if self.headers["Fastly-Key"] != TOKEN:
                return 401, {}, {"msg": "Provided credentials are missing or invalid"}
            tags, limit = body["surrogate_keys"], 256
            answer = dict.fromkeys(tags, "purge id")
        elif self.path == "/zones/zone/purge_cache":
            if self.headers["Authorization"] != f"Bearer {TOKEN}":
                error = {"code": 10000, "message": "Authentication error"}
                return 403, {}, {"success": False, "errors": [error]}
            tags, limit = body["tags"], 100
            answer = {"success": True, "errors": [], "result": {"id": "zone"}}
        else:
            return 404, {}, {}
        if not 0 < len(tags) <= limit:
            return 400, {}, {}
        self.server.purged += tags
        return 200, {}, answer

    def log_message(self, *args):
        pass


class StandIn(ThreadingHTTPServer):
    """``replies`` are given in place of the next answers, each as (status, headers, body)."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.purged, self.replies, self.calls = [], [], 0
        Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *exc_info):
        self.shutdown()
        self.server_close()

    def settings(self, name="Fastly", **options):
        place = {"service_id": "service"} if name == "Fastly" else {"zone_id": "zone"}
        return {
            "BACKEND": f"django_cachecontract.http.backends.{name}",
            "OPTIONS": {"api_url": self.url, "token": TOKEN, "timeout": 60, **place, **options},
        }
