"""The source lines that PyTorch's exporters leave in a model."""

import re
from collections.abc import Mapping, Sequence

from graphdbg.backends.shared.stacks import source_of, stack_of
from graphdbg.model.graph import Stack

_DYNAMO = re.compile(r'File "(.+)", line (\d+), in (.+)(?:\n(?!\s*File ")[ \t]+(.*))?')
_LEGACY = re.compile(r"^(.+)\((\d+)\): (\S+)$", re.MULTILINE)
_LONGEST_FILE = 1_000_000


class ExporterStacks:
    def __init__(self) -> None:
        self._quoted: dict[str, dict[int, str]] = {}

    def stack(self, metadata: Mapping[str, str], doc_string: str) -> Stack:
        found = _DYNAMO.findall(metadata.get("pkg.torch.onnx.stack_trace", doc_string))
        found = found or [(*each, "") for each in reversed(_LEGACY.findall(doc_string))]
        for file, line, _, text in found:
            lines = self._quoted.setdefault(file, {})
            if text.strip() and 0 < int(line) <= _LONGEST_FILE:
                lines[int(line)] = text.strip()
        return stack_of((file, int(line), function) for file, line, function, _ in found)

    def sources(self) -> dict[str, Sequence[str]]:
        """Each file as it is here, or, if it is absent or has changed, just its quoted lines."""
        sources = {}
        for file, quoted in self._quoted.items():
            lines = source_of(file) if file.endswith(".py") or file.startswith("<") else ()
            if any(n > len(lines) or lines[n - 1].strip() != text for n, text in quoted.items()):
                lines = [quoted.get(n + 1, "") for n in range(max(quoted))]
            if lines:
                sources[file] = lines
        return sources
