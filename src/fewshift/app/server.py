"""HTTP routes of the labelling app."""

import asyncio
import json
import mimetypes
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from pydantic import BaseModel, ValidationError
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import FileResponse, HTMLResponse, PlainTextResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp

from fewshift.app.access import add_access_control
from fewshift.app.gallery import GalleryQuery
from fewshift.app.session import Answer, LabelSession
from fewshift.app.views import Json, Views, render_saved_model
from fewshift.model.model import Model
from fewshift.model.run_directory import PREDICTIONS_FILE, REPORT_FILE
from fewshift.ui.rendering import encode_image, load_resized, render_template
from fewshift.utils.errors import FewshiftError
from fewshift.utils.limits import MAX_PIXELS

_MAX_SIDE_BY_SIZE = {"small": 256, "large": 1280, "full": MAX_PIXELS}
# The report of an untrusted run must not run scripts, which could read the URL token.
_REPORT_POLICY = (
    "default-src 'none'; style-src 'unsafe-inline'; img-src data:; form-action 'none'; "
    "frame-ancestors 'none'"
)


class _AnswersRequest(BaseModel):
    answers: list[Answer]


class _ClassRequest(BaseModel):
    name: str
    new_name: str | None  # None removes the class


class _UndoRequest(BaseModel):
    step: int


class Routes:
    """Request handlers. Those that change labels are coroutines, serialized by the event loop."""

    def __init__(self, session: LabelSession, model: Model, finish: Callable[[], Model]) -> None:
        self._session, self._views = session, Views(session)
        self._model, self._finish, self._finish_lock = model, finish, asyncio.Lock()
        self._directory = session.file.path.parent
        self._replies: dict[str, Json] = {}  # by Idempotency-Key

    async def get_page(self, request: Request) -> Response:
        page = render_template("app", run=self._directory.resolve().name)
        return HTMLResponse(page.encode(errors="replace"))

    async def get_state(self, request: Request) -> Response:
        return _make_json_response(self._views.render_state())

    async def get_grid(self, request: Request) -> Response:
        return _make_json_response(self._views.render_grid(request.query_params.get("guess", "")))

    async def get_gallery(self, request: Request) -> Response:
        query = GalleryQuery.model_validate(dict(request.query_params))
        return _make_json_response(self._views.render_gallery(query))

    def get_details(self, request: Request) -> Response:
        if (digest := request.path_params["id"]) not in self._session.row_by_digest:
            return PlainTextResponse("There is no such image.", 404)
        return _make_json_response(self._views.render_details(digest))

    async def post_answers(self, request: Request) -> Response:
        answers = _AnswersRequest.model_validate_json(await request.body()).answers

        def save_answers() -> Json:
            step, conflicts = self._session.save_answers(answers)
            return {"step": step, "kept": list(map(self._session.get_label, conflicts))}

        return self._apply_once(request, save_answers)

    async def post_class(self, request: Request) -> Response:
        edit = _ClassRequest.model_validate_json(await request.body())
        return self._apply_once(
            request, lambda: {"step": self._session.edit_class(edit.name, edit.new_name)}
        )

    async def post_undo(self, request: Request) -> Response:
        self._session.undo_step(_UndoRequest.model_validate_json(await request.body()).step)
        return _make_json_response({"state": self._views.render_state()})

    def _apply_once(self, request: Request, apply_change: Callable[[], Json]) -> Response:
        """The page repeats a request whose response was lost, with the same Idempotency-Key."""
        key = request.headers.get("idempotency-key", "")
        reply = self._replies.get(key) or apply_change()
        if key:
            self._replies[key] = reply
        return _make_json_response(reply | {"state": self._views.render_state()})

    async def post_finish(self, request: Request) -> Response:
        async with self._finish_lock:
            self._model = await run_in_threadpool(self._finish)
            self._session.set_saved_record(self._model.get_relocated_record())
        return _make_json_response({"state": self._views.render_state()})

    def get_model(self, request: Request) -> Response:
        return _make_json_response(render_saved_model(self._model, self._directory))

    def get_report(self, request: Request) -> Response:
        """Serve the report without its links, since no route serves file paths."""
        if error := self._check_output_file(REPORT_FILE):
            return error
        page = re.sub(rb'<a href="[^"]*"', b"<a", (self._directory / REPORT_FILE).read_bytes())
        return HTMLResponse(page, headers={"Content-Security-Policy": _REPORT_POLICY})

    def get_predictions(self, request: Request) -> Response:
        return self._check_output_file(PREDICTIONS_FILE) or FileResponse(
            self._directory / PREDICTIONS_FILE, media_type="text/csv", filename=PREDICTIONS_FILE
        )

    def _check_output_file(self, name: str) -> Response | None:
        """In an untrusted run, a symbolic link could lead to a private file."""
        if (file := self._directory / name).is_symlink() or not file.is_file():
            return PlainTextResponse(f"This run has no {name}. Finish writes one.", 404)
        return None

    def get_image(self, request: Request) -> Response:
        image = self._session.images.get(request.path_params["id"])
        max_side = _MAX_SIDE_BY_SIZE.get(request.path_params["size"])
        # Decode a copy, because a decoding failure sets `error` on the shared `InputImage`.
        if not (image and max_side and (resized := load_resized(replace(image), max_side))):
            return PlainTextResponse("There is no such image, or its file has changed.", 404)
        data, media_type = encode_image(
            resized, quality=92, lossless_if_small=max_side > _MAX_SIDE_BY_SIZE["small"]
        )
        return Response(
            data, media_type=media_type, headers={"Cache-Control": "private, max-age=3600"}
        )

    def get_heatmap(self, request: Request) -> Response:
        """Draw the saved model's evidence for its own prediction."""
        if not (image := self._session.images.get(digest := request.path_params["id"])):
            return PlainTextResponse("There is no such image.", 404)
        if digest in self._session.snapshot.held_out:
            return PlainTextResponse("Hidden, since this image measures the model.", 400)
        picture = self._model.draw_heatmap(replace(image))
        data, media_type = encode_image(picture, quality=92, lossless_if_small=True)
        return Response(data, media_type=media_type)


def create_app(
    session: LabelSession, model: Model, finish: Callable[[], Model], token: str
) -> ASGIApp:
    """`model` is the one that is saved in the run's directory, which `finish` replaces."""
    # The Windows registry may map .js to text/plain, which browsers refuse for a module.
    mimetypes.add_type("text/javascript", ".js")
    routes = Routes(session, model, finish)
    route_table = [
        Route("/", routes.get_page),
        Route("/state", routes.get_state),
        Route("/grid", routes.get_grid),
        Route("/gallery", routes.get_gallery),
        Route("/details/{id}", routes.get_details),
        Route("/answers", routes.post_answers, methods=["POST"]),
        Route("/class", routes.post_class, methods=["POST"]),
        Route("/undo", routes.post_undo, methods=["POST"]),
        Route("/finish", routes.post_finish, methods=["POST"]),
        Route("/model", routes.get_model),
        Route("/report", routes.get_report),
        Route("/predictions.csv", routes.get_predictions),
        Route("/images/{id}/{size}", routes.get_image),
        Route("/heatmaps/{id}", routes.get_heatmap),
        Mount("/static", StaticFiles(packages=[("fewshift.ui", "static")])),
    ]
    handlers: dict[Any, Any] = dict.fromkeys([FewshiftError, ValidationError], _handle_error)
    return add_access_control(
        Starlette(routes=[Mount(f"/{token}", routes=route_table)], exception_handlers=handlers),
        token,
    )


def _make_json_response(content: object) -> Response:
    """Serialize `content` as ASCII-escaped JSON, because file names may not be valid UTF-8."""
    return Response(json.dumps(content), media_type="application/json")


async def _handle_error(request: Request, error: Exception) -> Response:
    return PlainTextResponse(str(error).encode(errors="replace"), 400)
