"""Gathering one card's launches into graphs. A graph ends wherever the CPU or another card must go on."""

from colibri_client.gpu.card import Array, Card, Resources
from colibri_kernels.cpu.lowering import Lowering
from colibri_kernels.cpu.program import Program
from colibri_kernels.cuda.abi import Launch
from colibri_kernels.cuda.launches.dense import transfer
from colibri_kernels.cuda.workspace import Workspace
from colibri_kernels.ops.dataflow import Operand


class Segment:
    """`host` has the copy in RAM of every operand that moves."""

    def __init__(self, card: Card, space: Workspace, host: Lowering, resources: Resources) -> None:
        self.card = card
        self.space = space
        self.launches: list[Launch] = []
        self._host = host
        self._resources = resources

    def mapped(self, array: Array) -> int:
        return self._resources.mapped(self.card.gpu, array)

    def upload(self, array: Array, address: int) -> None:
        self.launches.append(transfer(self.mapped(array), address, array.nbytes))

    def download(self, array: Array, address: int) -> None:
        self.launches.append(transfer(address, self.mapped(array), array.nbytes))

    def upload_operand(self, operand: Operand) -> None:
        for array, address in zip(self._host.arrays(operand), self.space.addresses(operand), strict=True):
            self.upload(array, address)

    def download_operand(self, operand: Operand) -> None:
        for array, address in zip(self._host.arrays(operand), self.space.addresses(operand), strict=True):
            self.download(array, address)

    def start(self, program: Program) -> None:
        """Add a step that starts the launches so far."""
        self.card.add_launch(program, self.launches, self._resources)
        self.launches = []

    def finish(self, program: Program) -> None:
        """The same, and a step that waits for them."""
        self.start(program)
        self.card.add_wait(program)
