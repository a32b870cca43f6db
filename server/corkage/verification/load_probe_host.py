"""The program of the load probe's process."""

import gc

from corkage.config.server_settings import ServerSettings
from corkage.engines.failures import as_load_error, plain_message
from corkage.runtime.children.hosts import run_host
from corkage.runtime.process import return_freed_memory, tune_process
from corkage.servables.loading import ModelLoadSpec
from corkage.verification.verdicts import BatchObjection, Verdict
from corkage.verification.verifier import Verifier


class LoadProbeHost:
    """The server calls the steps in the order that they stand here."""

    async def load(self, spec: ModelLoadSpec, server: ServerSettings) -> None:
        with as_load_error():
            self._verifier = Verifier(spec, server)

    async def ask_reference(self) -> Verdict | None:
        return await self._verifier.ask_reference()

    async def compare(self) -> Verdict:
        return self._verifier.compare()

    async def judged_in(self) -> str | None:
        return self._verifier.judged_in

    async def check_batches(self) -> BatchObjection | None:
        return self._verifier.check_batches()

    async def free(self) -> None:
        if vars(self):
            vars(self).clear()
            gc.collect()
            return_freed_memory()


if __name__ == "__main__":
    tune_process()
    # Collections then need not walk the libraries.
    gc.freeze()
    run_host(LoadProbeHost(), plain_message)
