"""Takes the program out of an answer that also holds fences, prose, tests or a cut-off end."""

import ast
import re
import warnings
from collections.abc import Iterable
from typing import Any

FENCE = re.compile(r"```(?:python3?|py)[ \t]*\r?\n", re.IGNORECASE)
Function = ast.FunctionDef | ast.AsyncFunctionDef


def humaneval_programs(
    answers: Iterable[list[str]], problems: Iterable[dict[str, Any]]
) -> list[list[str]]:
    """A filter for the harness. An answer may go on from the prompt, or restate its function."""
    return [
        [clean(f"{problem['prompt']}\n{unfenced(x)}", problem["entry_point"]) for x in own]
        for own, problem in zip(answers, problems, strict=True)
    ]


def mbpp_programs(
    answers: Iterable[list[str]], problems: Iterable[dict[str, Any]]
) -> list[list[str]]:
    """A filter for the harness. It keeps what the problem's tests use."""
    return [
        [clean(unfenced(x), "\n".join(problem["test_list"])) for x in own]
        for own, problem in zip(answers, problems, strict=True)
    ]


def unfenced(answer: str) -> str:
    return FENCE.split(answer, maxsplit=1)[-1].partition("```")[0]


def clean(text: str, caller: str) -> str:
    """The imports in `text`, and the definitions that the code in `caller` needs."""
    statements = without_unfinished_repeats(longest_program(text))
    needed: set[str] = set()
    found = set(re.findall(r"\w+", caller))
    while not found <= needed:
        needed |= found
        found = {name for x in statements if names_set(x) & needed for name in names_in(x)}
    return "\n".join(
        ast.unparse(x)
        for x in statements
        if isinstance(x, ast.Import | ast.ImportFrom) or names_set(x) & needed
    )


def longest_program(text: str) -> list[ast.stmt]:
    """The run of lines that parses and has the most lines that are not blank."""
    lines = text.replace("\t", "    ").strip().splitlines()
    best: list[ast.stmt] = []
    best_size = 0
    for begin in range(len(lines)):
        run = lines[begin:]
        while (size := sum(bool(line.strip()) for line in run)) > best_size:
            try:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")  # such as invalid escapes in the model's code
                    best, best_size = ast.parse("\n".join(run)).body, size
            except (SyntaxError, ValueError, MemoryError, RecursionError) as error:
                # No run that goes on past the faulty line can parse.
                run = run[: min(getattr(error, "lineno", None) or len(run), len(run) - 1)]
    return best


def without_unfinished_repeats(statements: list[ast.stmt]) -> list[ast.stmt]:
    """Drops a function that returns nothing if another of its name does: a stub, or cut off."""
    finished = [
        x
        for x in statements
        if isinstance(x, Function) and any(isinstance(y, ast.Return) for y in ast.walk(x))
    ]
    names = {x.name for x in finished}
    return [
        x for x in statements if not isinstance(x, Function) or x in finished or x.name not in names
    ]


def names_set(statement: ast.stmt) -> set[str]:
    if isinstance(statement, Function | ast.ClassDef):
        return {statement.name}
    if isinstance(statement, ast.Assign):
        return set().union(*map(names_in, statement.targets))
    return names_in(statement.target) if isinstance(statement, ast.AnnAssign) else set()


def names_in(node: ast.AST) -> set[str]:
    return {x.id for x in ast.walk(node) if isinstance(x, ast.Name)}
