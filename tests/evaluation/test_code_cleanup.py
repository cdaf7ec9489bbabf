import pytest

from d2f_ext.evaluation.code_cleanup import humaneval_programs, mbpp_programs

PROMPT = 'from typing import List\n\n\ndef total(xs: List[int]) -> int:\n    """Adds up."""\n'
BODY = "    return sum(xs)\n"
WHOLE = "def total(xs):\n" + BODY


def run(program):
    scope = {}
    exec(program, scope)
    return scope


@pytest.mark.parametrize(
    "answer",
    [
        BODY,
        "\treturn sum(xs)\r\n",
        BODY + "```\nThis adds the numbers up.",
        BODY + "\nThat's all there is to it.",
        BODY + "\nassert total([1]) == 2\nprint(missing)\nunused = 1 / 0\n",
        BODY + "\nif __name__ != '':\n    raise SystemExit\n",
        BODY + "\ndef check(candidate):\n    assert candidate([1,",
        BODY + '\ndef total(xs):\n    """Again."""\n    result = 0\n    for x in',
        BODY + "\0",
        f"Here it is:\n```python\n{WHOLE}```\nUse it so:\n```python\nprint(total(x))\n```",
        "    return add(xs)\n\nimport math\nA, B = 0, 1\nC: int = A\n"
        "def add(xs):\n    return math.fsum(xs) + C\n",
        "    def inner():\n        return sum(xs)\n    return inner()\n" + "# more\n" * 200,
    ],
)
def test_a_right_answer_runs_whatever_surrounds_it(answer):
    [[program]] = humaneval_programs([[answer]], [{"prompt": PROMPT, "entry_point": "total"}])
    assert run(program)["total"]([1, 2, 3]) == 6


@pytest.mark.parametrize(
    ("answer", "result"), [("    return 0", 0), ("", None), ("I can't (", None)]
)
def test_a_wrong_answer_stays_wrong(answer, result):
    [[program]] = humaneval_programs([[answer]], [{"prompt": PROMPT, "entry_point": "total"}])
    assert run(program)["total"]([1, 2, 3]) == result


def test_mbpp_keeps_what_its_tests_use():
    answer = f"Sure!\n```python\nclass Pair: pass\n{WHOLE}def other(): pass\ntotal(None)\n```"
    problem = {"test_list": ["assert total([1]) == 1", "assert Pair()"]}
    [[program, prose]] = mbpp_programs([[answer, "No idea, sorry!"]], [problem])
    assert run(program).keys() == {"__builtins__", "Pair", "total"}
    assert prose == ""
