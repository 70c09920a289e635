"""VNN-LIB properties: boxes of inputs, each with the outputs that would be unsafe in it."""

import itertools
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple, NoReturn

from feint.core.errors import InputError

_TOKEN = re.compile(r"[()]|[^\s()]+")
_NUMBER = re.compile(r"[-+]?(\d{1,400}\.?\d{0,400}|\.\d{1,400})([eE][-+]?\d{1,3})?", re.ASCII)
_VARIABLE = re.compile(r"([XY])_(0|[1-9]\d{0,8})", re.ASCII)
_IGNORED = {"set-logic", "set-info", "set-option", "check-sat", "get-model", "exit"}
_OPPOSITES = {"<=": ">", "<": ">=", ">=": "<", ">": "<=", "and": "or", "or": "and"}
_MOST_CASES, _DEEPEST, _LARGEST = 100_000, 100, 1e38
_LEAST = 1e-15
"""With a smaller factor, the bounds could underflow."""
_MOST_ROWS, _MOST_BYTES = 2_000_000, 1 << 24
_MAX_COEFFICIENT_BITS = 1 << 13
"""Every literal fits. With no limit, a product would take time quadratic in its length."""
MAX_INPUT_COUNT = _MOST_BYTES // len("(declare-const X_0 Real)")

Sum = dict[str, Fraction]
"""The coefficient of each variable, and under the empty name the constant."""


class Row(NamedTuple):
    """The constraint `sum <= 0`, or if it is strict, `sum < 0`."""

    sum: Sum
    strict: bool

    def holds(self, values: dict[str, Fraction]) -> bool:
        total = sum(weight * values[name] if name else weight for name, weight in self.sum.items())
        return total < 0 if self.strict else total <= 0


@dataclass
class Case:
    """The property is violated by an input of this box whose outputs meet all the rows of any one clause."""

    low: tuple[Fraction, ...]
    high: tuple[Fraction, ...]
    excluded: set[tuple[int, Fraction]]
    """The faces that a strict inequality leaves out."""
    clauses: list[list[Row]] = field(default_factory=list)


class _Word(NamedTuple):
    text: str
    line: int


@dataclass
class _List:
    line: int
    items: list[_List | _Word] = field(default_factory=list)


class Property:
    """Reads a file for a network with so many inputs and outputs, or says on which line it cannot.

    `poll` is called between steps, and may raise to end the work.
    """

    def __init__(self, path: Path, inputs: int, outputs: int, poll: Callable[[], None] = lambda: None) -> None:
        self._poll = poll
        self._path, self._sizes = path, {"X": inputs, "Y": outputs}
        self._declared: dict[str, int] = {}
        self._rows, self._constrained = 0, set[str]()
        text = _read(path)
        self._last = text.rstrip().count("\n") + 1
        common: list[Row] = []
        branches: list[list[Row]] = [[]]
        for form in self._forms(text):
            options = self._command(form)
            if len(options) == 1:
                common += options[0]
            else:
                branches = self._product([branches, options], form)
        if missing := [name for at in range(inputs) if (name := f"X_{at}") not in self._declared]:
            self._fail(self._last, f"the network has {inputs} inputs, but {missing[0]} is not declared")
        self.cases = self._cases(common, branches)
        # A file that was cut short would otherwise be sat.
        if "Y" not in self._constrained:
            self._fail(self._last, "the file ends with no constraint on an output")

    def _forms(self, text: str) -> list[_List | _Word]:
        stack = [_List(0)]
        for line, content in enumerate(text.split("\n"), 1):
            for match in _TOKEN.finditer(content.partition(";")[0]):
                self._poll()
                if (token := match[0]) == "(":
                    stack.append(_List(line))
                    stack[-2].items.append(stack[-1])
                    if len(stack) > _DEEPEST:
                        self._fail(line, f"brackets are nested more than {_DEEPEST} deep")
                elif token != ")":
                    stack[-1].items.append(_Word(token, line))
                elif stack.pop().line == 0:
                    self._fail(line, "this ')' closes nothing")
        if len(stack) > 1:
            self._fail(stack[1].line, "this '(' is never closed")
        return stack[0].items

    def _command(self, form: _List | _Word) -> list[list[Row]]:
        head, rest = self._split(form)
        if head == "assert" and len(rest) == 1:
            return self._formula(rest[0], False)
        if head == "declare-const":
            words = [item.text for item in rest if isinstance(item, _Word)]
            if len(rest) != 2 or words[1:] != ["Real"] or not (match := _VARIABLE.fullmatch(words[0])):
                self._fail(form.line, "a declaration looks like (declare-const X_0 Real) or (declare-const Y_0 Real)")
            if int(match[2]) >= (size := self._sizes[match[1]]):
                kind = "inputs" if match[1] == "X" else "outputs"
                self._fail(form.line, f"{words[0]} is declared, but the network has {size} {kind}")
            self._declared[words[0]] = form.line
        elif head not in _IGNORED:
            self._fail(form.line, f"expected declare-const, or assert with one formula, not this {head!r:.40}")
        return [[]]

    def _formula(self, form: _List | _Word, negated: bool) -> list[list[Row]]:
        """In disjunctive normal form."""
        head, rest = self._split(form)
        if head == "not" and len(rest) == 1:
            return self._formula(rest[0], not negated)
        if head == "=":
            halves: list[_List | _Word] = [_List(form.line, [_Word(op, form.line), *rest]) for op in ("<=", ">=")]
            head, rest = "and", halves
        if head not in _OPPOSITES or not rest:
            self._fail(form.line, f"expected and, or, not or a comparison, with its operands, not this {head!r:.40}")
        head = _OPPOSITES[head] if negated else head
        if head in ("and", "or"):
            parts = [self._formula(item, negated) for item in rest]
            return self._product(parts, form) if head == "and" else [option for part in parts for option in part]
        if len(rest) != 2:
            self._fail(form.line, f"a comparison takes 2 terms, not {len(rest)}")
        less, more = map(self._term, rest if head.startswith("<") else rest[::-1])
        total = self._add([less, self._scale(more, Fraction(-1), form)])
        names = [name for name in total if name]
        if len(names) > 1 and any(name.startswith("X") for name in names):
            self._fail(form.line, "an input can only be compared with a number")
        if any(abs(weight) > _LARGEST for weight in total.values()):
            self._fail(form.line, "a number is too large")
        if any(abs(total[name]) < _LEAST for name in names):
            self._fail(form.line, "a factor is too small")
        return [[Row(total, "=" not in head)]]

    def _term(self, form: _List | _Word) -> Sum:
        if isinstance(form, _Word):
            self._poll()
            if form.text in self._declared:
                self._constrained.add(form.text[0])
                return {form.text: Fraction(1)}
            if not _NUMBER.fullmatch(form.text):
                self._fail(form.line, f"{form.text!r:.40} is neither a number nor a declared variable")
            return {"": Fraction(form.text)}
        head, rest = self._split(form)
        if head not in ("+", "-", "*") or not rest:
            self._fail(form.line, f"expected +, - or * with its operands, not this {head!r:.40}")
        terms = [self._term(item) for item in rest]
        if head == "*":
            terms.sort(key=any)
            if any(map(any, terms[:-1])):
                self._fail(form.line, "a product of variables is not linear")
            factor = {"": Fraction(1)}
            for term in terms[:-1]:
                factor = self._scale(factor, term.get("", Fraction(0)), form)
            return self._scale(terms[-1], factor[""], form)
        kept = len(terms) if head == "+" else len(terms) > 1
        return self._add([*terms[:kept], *(self._scale(term, Fraction(-1), form) for term in terms[kept:])])

    def _scale(self, total: Sum, factor: Fraction, form: _List | _Word) -> Sum:
        scaled: Sum = {}
        for name, weight in total.items():
            self._poll()
            scaled[name] = weight * factor
            if max(part.bit_length() for part in scaled[name].as_integer_ratio()) > _MAX_COEFFICIENT_BITS:
                self._fail(
                    form.line, f"a product needs more than {_MAX_COEFFICIENT_BITS:,} bits; write it as one number"
                )
        return scaled

    def _add(self, sums: list[Sum]) -> Sum:
        total: Sum = {}
        for name, weight in itertools.chain.from_iterable(part.items() for part in sums):
            self._poll()
            total[name] = total.get(name, 0) + weight
        return {name: weight for name, weight in total.items() if weight}

    def _split(self, form: _List | _Word) -> tuple[str, list[_List | _Word]]:
        self._poll()
        if isinstance(form, _Word):
            self._fail(form.line, f"expected '(', not {form.text!r:.40}")
        if not form.items or not isinstance(form.items[0], _Word):
            self._fail(form.line, "expected a name after '('")
        return form.items[0].text, form.items[1:]

    def _product(self, parts: list[list[list[Row]]], form: _List | _Word) -> list[list[Row]]:
        count = 1
        for part in parts:
            if (count := count * len(part)) > _MOST_CASES:
                self._fail(form.line, f"the alternatives multiply out to more than {_MOST_CASES:,} cases")
        self._spend(count * sum(max(map(len, part)) for part in parts), form.line)
        return [[row for option in choice for row in option] for choice in itertools.product(*parts)]

    def _spend(self, rows: int, line: int) -> None:
        self._rows += rows
        if self._rows > _MOST_ROWS:
            self._fail(line, f"the alternatives multiply out to more than {_MOST_ROWS:,} constraints")

    def _cases(self, common: list[Row], branches: list[list[Row]]) -> list[Case]:
        def on_inputs(row: Row) -> bool:
            return any(name.startswith("X") for name in row.sum)

        limits, always = [*filter(on_inputs, common)], [*itertools.filterfalse(on_inputs, common)]
        cases: dict[tuple[int, ...], Case] = {}
        self._spend(len(branches) * len(always), self._last)
        for branch in branches:
            self._poll()
            own = [*filter(on_inputs, branch)]
            if (key := tuple(map(id, own))) not in cases:
                self._spend(len(limits), self._last)
                cases[key] = self._box(limits + own)
            clause = [*always, *itertools.filterfalse(on_inputs, branch)]
            if all(row.holds({}) for row in clause if not any(row.sum)):
                cases[key].clauses.append([row for row in clause if any(row.sum)])
        return [case for case in cases.values() if case.clauses and not _is_empty(case)]

    def _box(self, rows: list[Row]) -> Case:
        lows, highs, excluded = dict[int, Fraction](), dict[int, Fraction](), set()
        for row in rows:
            self._poll()
            (name,) = filter(None, row.sum)
            at, limit = int(name[2:]), -row.sum.get("", Fraction(0)) / row.sum[name]
            ends, tighter = (highs, min) if row.sum[name] > 0 else (lows, max)
            ends[at] = tighter(limit, ends.get(at, limit))
            if row.strict:
                excluded.add((at, limit))
        inputs = range(self._sizes["X"])
        for at in inputs:
            if at not in lows or at not in highs or max(-lows[at], highs[at]) > _LARGEST:
                self._fail(self._declared[f"X_{at}"], f"X_{at} needs both a lower and an upper limit")
        return Case(tuple(map(lows.__getitem__, inputs)), tuple(map(highs.__getitem__, inputs)), excluded)

    def _fail(self, line: int, reason: str) -> NoReturn:
        raise InputError(f"{self._path}, line {line}: {reason}.")


def _read(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(_MOST_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path} ({error.strerror}). Check the path.") from None
    if len(content) > _MOST_BYTES:
        raise InputError(f"{path} is larger than {_MOST_BYTES >> 20} MiB. Split the property into several.")
    if b"\0" in content:
        raise InputError(f"{path} is not UTF-8 text. Unpack it if it is compressed, or save it as UTF-8.")
    return re.sub("\r\n?", "\n", content.decode("utf-8-sig", errors="replace"))


def _is_empty(case: Case) -> bool:
    pairs = enumerate(zip(case.low, case.high, strict=True))
    return any(low > high or (low == high and (at, low) in case.excluded) for at, (low, high) in pairs)
