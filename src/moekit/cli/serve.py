from typing import Annotated

import typer
from typer import Context

from moekit import DEFAULT_MODEL
from moekit.cli import options as o
from moekit.cli.loading import Loading


def serve(
    command: Context,
    model: o.Model = DEFAULT_MODEL,
    adapter: o.Adapter = None,
    weights: o.Weights = "auto",
    device: o.Device = "auto",
    context: o.ContextLength = None,
    threads: o.Threads = None,
    memory: o.Memory = None,
    expert_parallel: o.ExpertParallel = 1,
    tensor_parallel: o.TensorParallel = 1,
    host: Annotated[str, typer.Option(help="0.0.0.0 lets other machines in.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free one.")] = 8000,
    api_key: Annotated[
        str | None, typer.Option(envvar="MOEKIT_API_KEY", help="Require this bearer token.")
    ] = None,
    allow_origin: Annotated[
        list[str] | None,
        typer.Option(help="Let pages from this origin, or *, call the API. May be repeated."),
    ] = None,
    max_queue: Annotated[
        int, typer.Option(min=1, help="Answers that may be running or waiting. More get 429.")
    ] = 512,
    speculate: o.Speculate = True,
) -> None:
    """Serve an OpenAI-compatible API, and a chat page."""
    from moekit.server.access import Access
    from moekit.server.listening import bind, run

    loading = Loading.of(command).on_first_rank()
    with bind(host, port) as socket:
        access = Access.of(socket.getsockname()[0], api_key, allow_origin or [])
        from moekit.server.app import create_app

        loader = loading.loader()
        loader.defaults = loader.defaults.updated(speculate=speculate)
        run(create_app(loader.load(), model, access, max_queue), socket, access)
