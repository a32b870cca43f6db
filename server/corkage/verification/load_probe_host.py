"""The program of the load probe's process."""

import gc
import pickle

from corkage.config.server_settings import ServerSettings
from corkage.engines.failures import plain_message
from corkage.engines.selection import compile_model
from corkage.errors import LoadError
from corkage.runtime.children.channel import Message
from corkage.runtime.children.child_side import answer_parent
from corkage.runtime.process import return_freed_memory, tune_process
from corkage.tasks.loading import ModelLoadSpec, engine_options, make_servable
from corkage.verification.verdicts import BatchObjection, CheckFailed, Verdict
from corkage.verification.verifier import Verifier


class LoadProbeHost:
    """The server calls the steps in the order that they stand here."""

    def load(self, spec: ModelLoadSpec, server: ServerSettings) -> None:
        (settings, path, selection, *_), options = spec, engine_options(server)
        model = compile_model(path, settings, selection, options)
        # A task is verified as the model within it, whose inputs are tensors.
        self._servable, self._server = make_servable(model, spec._replace(recipe=None), server), server
        self._verifier = Verifier(path, settings, selection, options, model)

    def ask_reference(self) -> Verdict | None:
        return self._verifier.ask_reference(self._servable, self._server.max_request_bytes)

    def compare(self) -> Verdict:
        return self._verifier.compare()

    def check_batches(self) -> BatchObjection | None:
        return self._verifier.check_batches()

    def free(self) -> None:
        if vars(self):
            vars(self).clear()
            gc.collect()
            return_freed_memory()

    def answer(self, request: Message) -> Message:
        step, arguments = pickle.loads(request.content)
        try:
            outcome = getattr(self, step)(*arguments)
        except LoadError as error:
            outcome = error.detached()
        except Exception as error:
            outcome = LoadError(plain_message(error)) if step == "load" else CheckFailed(plain_message(error))
        return Message(pickle.dumps(outcome))


if __name__ == "__main__":
    tune_process()
    # Collections then need not walk the libraries.
    gc.freeze()
    answer_parent(LoadProbeHost().answer)
