"""The data that the command trains on if it is given none."""

import ast
import random
import sysconfig
from pathlib import Path

DOCSTRING_EXAMPLES = 220


def docstring_pairs() -> list[dict[str, str]]:
    """Short functions of the standard library without their docstrings, and those docstrings."""
    pairs = {}
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.FunctionDef) and len(node.body) > 1 and (docstring := ast.get_docstring(node)):
                node.body = node.body[1:]
                if len(code := ast.unparse(node)) < 900 and len(docstring) < 600:
                    pairs[code] = {
                        "instruction": f"Write the docstring of this function.\n\n{code}",
                        "response": docstring,
                    }
    return random.Random(0).sample(list(pairs.values()), min(DOCSTRING_EXAMPLES, len(pairs)))
