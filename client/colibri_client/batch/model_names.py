"""What a body's `model` means, given that the command has named one."""

from colibri_client.api.model_pool import LATEST_TAG
from colibri_client.engine.runner import Runner
from colibrid.common.errors import ColibriError
from colibrid.common.terminal import say
from colibrid.ipc import protocol
from colibrid.ipc.connection import Connection


class ModelNames:
    def __init__(self, runner: Runner) -> None:
        with Connection(runner.socket) as connection:
            models = connection.ask(protocol.GetStatus(), protocol.Status).models
        names = {model.name: {model.name, model.pulled_from or model.name, model.path} for model in models}
        self._model = runner.name
        self._own = {"", runner.name, *names.get(runner.name, ())}
        self._others = set[str]().union(*names.values()) - self._own
        self._has_met_unknown = False

    def check(self, named: str) -> None:
        """A file that was made for another service names that service's model, and the command's stands in for it."""
        if named not in self._own and named not in self._others:
            named = named.removesuffix(LATEST_TAG)
        if named in self._others:
            raise ColibriError(f"it asks for the model {named}, and this batch runs {self._model}. Put it in another")
        if named not in self._own and not self._has_met_unknown:
            self._has_met_unknown = True
            say(f"Note: {self._model} answers the requests for models that aren't here, such as {named!r:.100}.")
