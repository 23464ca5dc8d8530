"""Where a non-finite value was born, and the way that it took from there."""

from collections.abc import Hashable
from dataclasses import dataclass, field

from graphdbg.model.graph import Kind, Node
from graphdbg.model.run import Run, TensorRecord
from graphdbg.model.values import Array


@dataclass(eq=False)
class Origin:
    run: Run
    record: TensorRecord
    elements: Array | None
    """Those that went bad here and reach a symptom; None stands for all that are bad."""
    path: list[tuple[Run, TensorRecord]]
    """From here to the symptom."""
    leaked: TensorRecord | None = None
    """A feed that the forward pass masks out, and that this op has let into a gradient."""
    alike: list["Origin"] = field(default_factory=list)
    """Other places at which the same fault shows."""

    @property
    def node(self) -> Node:
        return self.run.graph.nodes[self.record.node_name]

    @property
    def is_input(self) -> bool:
        return self.node.kind is Kind.FEED or self.record.tensor_name in self.run.feeds

    @property
    def is_received(self) -> bool:
        """Whether it came from another process."""
        return self.run.graph.meaning(self.record.node_name).op.name == "collective"

    @property
    def is_unreproduced(self) -> bool:
        """Whether the real run had a fault here, and the replay had none."""
        return self.record.tensor_name in self.run.unreproduced

    @property
    def place(self) -> Hashable:
        """What the origins of one fault have in common, in one run and from run to run."""
        node = self.node
        if node.kind is Kind.VARIABLE:
            return Kind.VARIABLE
        if node.kind is Kind.CONSTANT and node.location:
            return node.location
        if self.is_input or node.location is None:
            return node.forward.name if node.forward else node.name
        return node.location, node.library_location, node.forward and node.forward.op_type
