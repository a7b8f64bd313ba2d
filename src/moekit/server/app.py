"""The ASGI application: its routes and middleware."""

import time
from importlib.resources import files
from typing import Any

from fastapi import FastAPI, Request
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import HTMLResponse, JSONResponse, Response
from starlette.routing import Route

from moekit.llm import LLM
from moekit.server.admission import AdmissionController
from moekit.server.auth import AccessPolicy, AuthMiddleware
from moekit.server.endpoint import CompletionEndpoint, ServerState
from moekit.server.errors import ApiError
from moekit.server.metrics import ServerMetrics
from moekit.server.openai.codec import CHAT_COMPLETIONS, COMPLETIONS, encode_error

CODECS = {"/v1/chat/completions": CHAT_COMPLETIONS, "/v1/completions": COMPLETIONS}

CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data:; "
    "connect-src 'self'; frame-ancestors 'none'"
)


def create_app(
    llm: LLM, served_model_name: str, access: AccessPolicy, max_queue: int, expert_metrics: bool
) -> FastAPI:
    llm.limit_step_latency()
    admission = AdmissionController(max_queue, has_several_keys=len(set(access.api_keys)) > 1)
    state = ServerState(llm, served_model_name, ServerMetrics(llm, expert_metrics), admission)

    app = FastAPI(openapi_url=None, redirect_slashes=False)
    for path, codec in CODECS.items():
        app.router.routes.append(Route(path, CompletionEndpoint(state, codec), methods=["POST"]))
    app.add_middleware(AuthMiddleware, access=access, encode_error=encode_error)
    if access.allowed_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=access.allowed_origins,
            allow_methods=["*"],
            allow_headers=["*"],
        )

    chat_html = files("moekit.server").joinpath("chat.html").read_text(encoding="utf-8")
    model_card = {
        "id": served_model_name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "moekit",
        "max_model_len": llm.max_model_len,
        "layers": llm.config.num_layers,
        "experts": llm.config.num_experts,
        "experts_per_token": llm.config.top_k,
    }

    @app.get("/")
    async def chat_page() -> Response:
        return HTMLResponse(chat_html, headers={"Content-Security-Policy": CONTENT_SECURITY_POLICY})

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        if failure := llm.get_stats().failure:
            return JSONResponse({"status": "failed", "error": failure}, 503)
        return JSONResponse({"status": "ok"})

    @app.get("/metrics")
    def metrics() -> Response:
        return Response(state.metrics.render(), media_type=CONTENT_TYPE_LATEST)

    @app.get("/v1/models")
    async def list_models() -> dict[str, Any]:
        return {"object": "list", "data": [model_card]}

    @app.get("/v1/models/{name:path}")
    async def retrieve_model(name: str) -> dict[str, Any]:
        return model_card  # Every name stands for the one model that is loaded.

    @app.exception_handler(HTTPException)
    async def unknown_route(request: Request, error: HTTPException) -> Response:
        message = (
            f"There is no {request.method} {request.url.path:.100}. POST to {' or '.join(CODECS)}."
        )
        response = ApiError(error.status_code, message).to_response(encode_error)
        response.headers.update(error.headers or {})
        return response

    return app
