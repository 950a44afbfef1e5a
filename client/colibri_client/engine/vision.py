"""A loaded model's side of images: finding its tower, and embedding those images that the prefix cache lacks."""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path

from colibri_client.images.prompts import PreparedImage, Preprocessor, Prompt
from colibri_client.runtime.images import ImageSpan
from colibri_kernels import KernelError
from colibri_kernels.common.layout import Floats2D
from colibrid.common.errors import ColibriError, TowerError
from colibrid.common.sizes import MIB
from colibrid.ipc import protocol
from colibrid.ipc.launch import reconnect

# For a prompt that is sent again, whose last block and so perhaps the end of its image is computed again.
RECENT_BYTES = 128 * MIB


def spans_in(prompt: list[int], controls: Mapping[str, int]) -> dict[ImageSpan, PreparedImage]:
    """Where each of a prompt's images lies. No user's text gives control tokens, so its placeholders tell."""
    spans = {}
    start = 0
    for image in prompt.images if isinstance(prompt, Prompt) else ():
        preprocessor = image.preprocessor
        placeholders = [controls[preprocessor.format.placeholder]] * image.tokens
        while True:  # A template may spell these tokens too.
            start = prompt.index(controls[preprocessor.format.opening], start) + 1
            if prompt[start : start + image.tokens] == placeholders:
                break
        spans[ImageSpan(start, *image.grid, image.digest, preprocessor.config.is_bidirectional)] = image
    return spans


class Vision:
    def __init__(self, socket: Path, name: str, threads: int) -> None:
        self.max_tokens: int | None = None  # of an image, in place of the stored `image_tokens`
        self._socket = socket
        self._name = name
        self._threads = threads
        self._recent = OrderedDict[tuple[str, bytes], Floats2D]()

    def preprocessor(self) -> Preprocessor:
        """Any thread may call it. It asks each time, since a tower may be pulled while a server runs."""
        with reconnect(self._socket) as connection:
            found = connection.ask(protocol.FindTower(self._name), protocol.FoundTower)
            stored = connection.ask(protocol.ReadDefaults(self._name), protocol.StoredDefaults).defaults
        if found.config is None or found.absence:
            raise ColibriError(found.absence)
        return Preprocessor(found.config, found.identity, self.max_tokens or stored.image_tokens)

    def embed(
        self, images: list[PreparedImage], width: int, salt: str | None, check: Callable[[], None] | None
    ) -> list[Floats2D]:
        """As with KV state, only a caller with the same salt finds them again. With None, nobody does."""
        from colibri_client.engine.tower import TowerEngine

        found: dict[bytes, Floats2D] = {}
        tower = None
        with ExitStack() as resources:
            for image in images:
                known = found.get(image.digest)
                if known is None and salt is not None:
                    known = self._recent.pop((salt, image.digest), None)
                if known is None:
                    try:
                        tower = tower or TowerEngine(
                            resources.enter_context(reconnect(self._socket)), self._name, self._threads, resources
                        )
                        if tower.identity != image.preprocessor.identity:
                            raise ColibriError("its files have just changed. Try again")
                        if image.preprocessor.config.output_dim != width:
                            raise ColibriError(f"it is for a model of width {image.preprocessor.config.output_dim}")
                        known = tower.embed(image.pixels(), check)
                    except (ColibriError, KernelError) as error:
                        raise TowerError(f"can't use the vision tower of {self._name}: {error}") from error
                found[image.digest] = known
                if salt is not None:
                    self._remember((salt, image.digest), known)
        return [found[image.digest] for image in images]

    def _remember(self, key: tuple[str, bytes], embeddings: Floats2D) -> None:
        self._recent[key] = embeddings
        while sum(each.nbytes for each in self._recent.values()) > RECENT_BYTES:
            self._recent.popitem(last=False)
