"""The dashboard's read-only server, for this package's pages and the unmodified `optuna-dashboard`."""

import errno
from collections.abc import Iterable
from contextlib import suppress
from html import escape
from pathlib import Path
from socketserver import ThreadingMixIn
from typing import Any
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer, make_server
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

import optuna_dashboard

from tune_titanic.exceptions import UserError
from tune_titanic.storage.directory import RunDirectory
from tune_titanic.visualization.live_pages import PAGE_RENDERERS, build_navigation_links, render_runs_page
from tune_titanic.visualization.optuna_view import RunsStorage
from tune_titanic.visualization.page import read_script
from tune_titanic.visualization.run_monitor import RunRegistry

_DEFAULT_PORT = 8080
_SCRIPT_PATHS = ("/plotly.js", "/plots.js", "/live.js")
_OPTUNA_PATH_PREFIXES = ("/dashboard", "/api/", "/static/", "/csv/", "/favicon")
_HTML_HEADERS = {"Content-Type": "text/html; charset=utf-8"}

HttpResponse = tuple[str, str, dict[str, str]]


def _handle_page_request(registry: RunRegistry, path: str, query: dict[str, str]) -> HttpResponse:
    if path in _SCRIPT_PATHS:
        return "200 OK", read_script(path[1:]), {"Content-Type": "text/javascript; charset=utf-8"}
    if path == "/" and not registry.is_single_run:
        return "200 OK", render_runs_page(registry), _HTML_HEADERS
    run_path, _, page = path.rpartition("/")
    page = page.removesuffix(".html")
    for run in registry.list_runs() if page in PAGE_RENDERERS else []:
        if f"{run_path}/" == unquote(run.url, "latin-1"):
            return "200 OK", PAGE_RENDERERS[page](run, build_navigation_links(registry, run), query), _HTML_HEADERS
        if registry.is_single_run and not run_path:
            return "302 Found", "", {"Location": run.url + page + (f"?{urlencode(query)}" if query else "")}
    return "404 Not Found", 'Page not found. <a href="/">Go to the start page</a>', _HTML_HEADERS


def create_wsgi_app(registry: RunRegistry) -> WSGIApplication:
    optuna_app = optuna_dashboard.wsgi(RunsStorage(registry))

    def handle_request(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        path = environ["PATH_INFO"]
        # Prevent DNS rebinding: a foreign host name that resolves to loopback is still in the Host header.
        if urlsplit("//" + environ.get("HTTP_HOST", "localhost")).hostname not in ("127.0.0.1", "localhost", "::1"):
            response = "403 Forbidden", "The dashboard answers on localhost only.", _HTML_HEADERS
        elif environ["REQUEST_METHOD"] not in ("GET", "HEAD"):
            response = "403 Forbidden", '{"reason": "The dashboard is read-only."}', _HTML_HEADERS
        elif path.startswith(_OPTUNA_PATH_PREFIXES):
            return optuna_app(environ, start_response)
        else:
            try:
                response = _handle_page_request(registry, path, dict(parse_qsl(environ.get("QUERY_STRING", ""))))
            except (UserError, OSError) as error:
                response = "500 Internal Server Error", escape(str(error)), _HTML_HEADERS
        start_response(response[0], list(response[2].items()))
        return [response[1].encode(errors="replace")]

    return handle_request


class _ThreadingServer(ThreadingMixIn, WSGIServer):
    daemon_threads = True


class _SilentHandler(WSGIRequestHandler):
    def log_message(self, format: str, *args: Any) -> None:
        """Discard the access log, which polling would flood."""


def serve_dashboard(path: str, port: int | None) -> None:
    """Serve the run or directory of runs at `path` on loopback until interrupted. `port=None` prefers 8080."""
    if port is not None and not 0 <= port < 2**16:
        raise UserError(f"`port` must be an integer from 0 to 65535, got {port}.")
    if not (registry := RunRegistry(Path(path).expanduser().resolve())).path.is_dir():
        raise UserError(f"There is no run or directory of runs at {path}.")
    if registry.is_single_run:
        RunDirectory.open_existing(path)
    app = create_wsgi_app(registry)
    for candidate in (_DEFAULT_PORT, 0) if port is None else (port,):
        try:
            server = make_server("127.0.0.1", candidate, app, _ThreadingServer, _SilentHandler)
            break
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
    else:
        raise UserError(f"Port {port} is in use. Choose another `port`.")
    print(f"Dashboard: http://127.0.0.1:{server.server_port}/ (Ctrl-C stops it)", flush=True)
    with server, suppress(KeyboardInterrupt):
        server.serve_forever()
