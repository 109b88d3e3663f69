"""Access control of the app's server: a loopback host, the same origin and the URL token."""

import re
import secrets

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

# Accept any port, because an SSH tunnel's local port may differ from the server's.
_LOOPBACK_HOST = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?")
_SECURITY_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "frame-ancestors 'none'",  # other directives are in a <meta> tag
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
_PROXY_REMEDY = (
    "The app does not work through a proxy, such as a notebook's. Forward its port with `ssh -L` "
    "and open the address that it printed, or label in the page that `fewshift suggest` makes."
)


def add_access_control(app: ASGIApp, token: str) -> ASGIApp:
    async def check_access(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                for name, value in _SECURITY_HEADERS.items():
                    MutableHeaders(scope=message).setdefault(name, value)
            await send(message)

        reason = _find_refusal_reason(scope, token)
        await (PlainTextResponse(reason, 403) if reason else app)(scope, receive, send_with_headers)

    return check_access


def _find_refusal_reason(scope: Scope, token: str) -> str | None:
    """Host is checked against DNS rebinding, and Origin against CSRF."""
    headers = Headers(scope=scope)
    if not _LOOPBACK_HOST.fullmatch(host := headers.get("host", "")):
        return f"This request was not addressed to 127.0.0.1 or localhost. {_PROXY_REMEDY}"
    if headers.get("origin") not in (None, f"http://{host}"):
        return f"This request came from a page at another address. {_PROXY_REMEDY}"
    request_token = scope["raw_path"].removeprefix(b"/").split(b"/")[0]
    if not secrets.compare_digest(request_token, token.encode()):
        return "Open the whole address that `fewshift label` printed. It is new at each start."
    return None
