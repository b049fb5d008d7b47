"""A loopback proxy that stands before the test's MLflow server and misbehaves on request."""

import http.client
import http.server
import threading
import urllib.parse


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        proxy = self.server.proxy
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        mode = (proxy.rule and proxy.rule(self.path, body)) or proxy.mode
        if proxy.token not in (None, self.headers.get("Authorization")):
            mode = 401
        proxy.workspaces.add(self.headers.get("X-MLFLOW-WORKSPACE"))
        proxy.requests.append((mode, self.path, self.headers.get("Authorization")))
        if mode == "hang":
            proxy.released.wait(120)
        elif isinstance(mode, int):
            self._answer(mode, b"not now")
        else:
            proxy.released.wait(proxy.delay if self.path.endswith("log-batch") else 0)
            upstream = http.client.HTTPConnection(proxy.upstream, timeout=120)
            upstream.request(self.command, self.path, body, dict(self.headers))
            response = upstream.getresponse()
            status, content = response.status, response.read()
            upstream.close()
            lost = mode == "lose answers" and self.command == "POST" and not self.path.endswith("search")
            self._answer(*((502, b"lost") if lost else (status, content)))

    do_POST = do_PUT = do_PATCH = do_GET

    def _answer(self, status, content):
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *arguments):
        pass


class _Server(http.server.ThreadingHTTPServer):
    def handle_error(self, request, address):
        """Clients are killed in mid-request on purpose."""


class Proxy:
    """Its mode is "up", "down" (the port refuses), "hang", "lose answers" (writes land, unconfirmed) or a status.

    Its `rule` may give another mode from a request's path and body. With a `token`, any other is refused.
    """

    def __init__(self, upstream):
        self.upstream = urllib.parse.urlsplit(upstream).netloc
        self.requests, self.workspaces = [], set()
        self.rule = self.token = None
        self.released = threading.Event()
        self.port = self.delay = 0
        self._server = None
        self.set("up")
        self.url = f"http://127.0.0.1:{self.port}"

    def set(self, mode):
        self.mode = mode
        if mode == "down" and self._server:
            self._server.shutdown()
            self._server.server_close()
            self._server = None
        elif mode != "down" and not self._server:
            self._server = _Server(("127.0.0.1", self.port), _Handler)
            self._server.proxy, self.port = self, self._server.server_port
            threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def set_at_next_points(self, mode):
        """An outage that began sooner could meet the tags or the view, and the points would then never be tried."""

        def rule(path, body):
            if path.endswith("log-batch") and b'"step"' in body:
                self.rule, self.mode = None, mode

        self.rule = rule

    def count(self, mode, ending=""):
        return sum(seen == mode and path.partition("?")[0].endswith(ending) for seen, path, _ in self.requests)

    def close(self):
        self.released.set()
        self.set("down")
