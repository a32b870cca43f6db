"""The requests that `corkage bench` sends to a model that takes tensors."""

from itertools import cycle

from corkage.tools.benchmarking.load_generation import Call
from corkage.tools.benchmarking.sample_inputs import made_up_inputs
from corkage.verification.request_files import read_requests
from corkage_client import AsyncClient


async def tensor_call(
    client: AsyncClient, name: str, version: str | None, files: list[str], texts: list[str], shapes: list[str]
) -> Call:
    model = await client.model_metadata(name, version=version)
    requests = [inputs for _, inputs in read_requests(files, texts, model)]
    in_turn = cycle(requests or [made_up_inputs(model, shapes, "--shape")])

    async def call() -> None:
        await client.infer(name, next(in_turn), version=version)

    # Inputs that the model refuses end the run here, with the reason.
    for _ in range(max(1, len(requests))):
        await call()
    return call
