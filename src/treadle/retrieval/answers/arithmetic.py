"""Evaluates a model's arithmetic exactly, over numbers that its sources have."""

import ast
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from decimal import ROUND_HALF_UP, Context, Decimal
from fractions import Fraction
from math import floor

from treadle.retrieval.citations.cite import checked_sources
from treadle.retrieval.citations.numbers import Number, numbers_in
from treadle.retrieval.citations.passages import Passage
from treadle.retrieval.nodes import NodeWithScore
from treadle.support.errors import InputError

MAX_LENGTH, MAX_DEPTH, MAX_DIGITS = 1000, 100, 40
_MOST_ADDENDS = 12  # of an average whose divisor no source has

_DECIMALS = Context(prec=2 * MAX_DIGITS, rounding=ROUND_HALF_UP)
_FUNCTIONS = ("sum", "min", "max", "abs", "round", "average", "avg", "mean")
_SIGNS = str.maketrans("×·÷−–[]", "**/--()", "$£€¥₹`\\")
_TOKEN = re.compile(
    r"(?P<number>(?:\d{1,3}(?:[ \u00a0\u2009\u202f'’]\d{3}(?!\d))+|\d+|\.\d+)(?:[.,]\d+)*"
    r"(?:\s*(?:thousand|million|billion|trillion)\b)?(?:\s*%)?)|[^\W\d]+|\S"
)
_GRAMMAR = "Use only numbers, + - * /, brackets, and sum, min, max, abs, round or average."


@dataclass(frozen=True)
class Calculation:
    """What `calculate` found: the `value`, and `text`, which is that rounded for a reader.

    `working` is the expression with its result, and `passages` hold its numbers.
    """

    value: Decimal
    text: str
    working: str
    passages: list[Passage]


def calculate(
    expression: str, sources: Iterable[NodeWithScore | Passage], *, question: str = ""
) -> Calculation:
    """Evaluate `expression` exactly. It has `+ - * /`, brackets, and `sum`, `min`, `max`, `abs`,
    `round` and `average`.

    A number that neither `sources` nor `question` has raises `InputError`, unless it is 0, a power
    of ten, or a divisor up to 12. The result has the `value`, its rounded `text`, the `working`,
    and the `passages` to cite.
    """
    if not isinstance(expression, str) or len(expression) > MAX_LENGTH:
        raise InputError(f"An expression is a string of at most {MAX_LENGTH:,} characters.")
    known = _Known(checked_sources(sources, NodeWithScore | Passage), question)
    tokens = list(_tokens(expression, known))
    code = [f"n{at}" if isinstance(each, _Operand) else each for at, each in enumerate(tokens)]
    try:
        tree = ast.parse(" ".join(code), mode="eval").body
    except (SyntaxError, MemoryError) as error:  # the parser's word for too deep
        raise InputError(f"{expression!r:.100} is not an expression. {_GRAMMAR}") from error
    evaluator = _Evaluator(tokens, known)
    result = evaluator.value(tree)
    shown = result.size * (100 if result.is_percent else 1)
    value = _DECIMALS.divide(shown.numerator, shown.denominator)
    text = _rounded(value) + "%" * result.is_percent
    return Calculation(value, text, f"{_written(tokens)} = {text}", _fewest(evaluator.holders))


@dataclass(frozen=True)
class _Operand:
    text: str
    digits: Decimal
    scale: int = 1

    @property
    def is_percent(self) -> bool:
        return self.text.endswith("%")


@dataclass(frozen=True)
class _Value:
    """An exact value. 15% has the size 3/20, and stays a percentage when others are added to it."""

    size: Fraction
    is_percent: bool = False


class _Known:
    """The numbers of the sources and the question, without their signs."""

    def __init__(self, sources: list[NodeWithScore | Passage], question: str) -> None:
        self._found: dict[Decimal, list[tuple[Passage | None, Number]]] = {}
        self._commas = 0  # how many more numbers have a decimal comma than a decimal point
        self._add(question, None)
        for source in sources:
            for passage in [source] if isinstance(source, Passage) else Passage.all_in(source):
                self._add(passage.text, passage)

    def _add(self, text: str, passage: Passage | None) -> None:
        for number in numbers_in(text):
            if mark := re.search(r"\d([.,])\d\d?\b", number.text):
                self._commas += 1 if mark[1] == "," else -1
            is_percent = "%" in text[number.start : number.end + 2]
            for size in {value.copy_abs() for value in number.values}:
                for each in {size, size * number.scale, size / 100 if is_percent else size}:
                    self._found.setdefault(each, []).append((passage, number))

    def operand(self, text: str) -> _Operand | None:
        """The number that `text` is, if it is one, with the decimal mark that the sources use."""
        number, *others = numbers_in(text)
        if others and number.end <= others[0].start:
            return None
        return _Operand(text, number.values[-1 if self._commas > 0 else 0], number.scale)

    def holders(self, operand: _Operand) -> list[Passage | None]:
        """The passages that have it. None stands for the question."""
        whole = self._found.get(operand.digits * operand.scale, [])
        # A table gives its scale once, far from its numbers.
        bare = [found for found in self._found.get(operand.digits, []) if found[1].scale == 1]
        return [passage for passage, _ in whole + bare]

    def has(self, text: str) -> bool:
        return bool((operand := self.operand(text)) and self.holders(operand))

    def is_bracketed(self, operand: _Operand) -> bool:
        found = self._found.get(operand.digits, [])
        return any("(" in number.text and number.values[0] < 0 for _, number in found)


def _tokens(expression: str, known: _Known) -> Iterator[str | _Operand]:
    text = re.sub(r"[=≈].*", "", expression.translate(_SIGNS).lower().lstrip("= "), flags=re.DOTALL)
    text = re.sub(r"(?<=[\d\s)%])x(?=[\d\s(])", "*", text).strip().removesuffix(".")
    calls: list[bool] = []  # for each open bracket, whether it holds a function's arguments
    before = ""
    for found in _TOKEN.finditer(text):
        token = found[0]
        if found["number"]:
            is_argument = calls[-1:] == [True] and "," in token
            for at, part in enumerate(_arguments(token, text, known) if is_argument else [token]):
                if not (operand := known.operand(part)):
                    raise InputError(f"{part} is not a number. Write it as 1234.5.")
                is_alone = before == "(" and text[found.end() :].lstrip().startswith(")")
                if is_alone and not is_argument and not calls[-1] and known.is_bracketed(operand):
                    raise InputError(f"({part}) may mean a loss. Write -{part} or {part}.")
                if at:
                    yield ","
                yield operand
        elif token in (*"+-*/(),", *_FUNCTIONS):
            if token == "(":
                is_list = before == "(" and calls[-1] and "[" in expression
                calls.append(before in _FUNCTIONS or is_list)
            elif token == ")":
                del calls[-1:]
            yield token
        else:
            raise InputError(f"{token!r:.40} can't be in an expression. {_GRAMMAR}")
        before = token


def _arguments(token: str, text: str, known: _Known) -> list[str]:
    """Whether the `1,200` of `max(1,200)` is one number or two, if the sources tell."""
    parts = token.split(",")
    if re.search(r",\s", text) or any(re.match(r"0\d", part) for part in parts):
        return [token]
    is_one = known.has(token)
    are_several = all(map(known.has, parts[:-1])) and (
        known.has(parts[-1]) or ("round" in text and len(parts[-1]) == 1)
    )
    if is_one == are_several:
        raise InputError(
            f"Can't tell which numbers {token} stands for. Use the sources' numbers, with no "
            "thousands separators, and a space after each comma."
        )
    return [token] if is_one else parts


class _Evaluator:
    """Evaluates in fractions, and notes for each number the passages that have it."""

    def __init__(self, tokens: list[str | _Operand], known: _Known) -> None:
        self._operands = {f"n{at}": t for at, t in enumerate(tokens) if isinstance(t, _Operand)}
        self._known = known
        self.holders: list[list[Passage]] = []

    def value(self, node: ast.expr, depth: int = 0, after: ast.operator | None = None) -> _Value:
        """`after` is the operator that `node` is an operand of; of a division, the divisor."""
        if (depth := depth + 1) > MAX_DEPTH:
            raise InputError(f"An expression nests at most {MAX_DEPTH} operations. Use sum().")
        match node:
            case ast.Name(name) if name in self._operands:
                result = self._number(self._operands[name], after)
            case ast.UnaryOp(ast.USub() | ast.UAdd() as sign, operand):
                inner = self.value(operand, depth, after)
                size = -inner.size if isinstance(sign, ast.USub) else inner.size
                result = _Value(size, inner.is_percent)
            case ast.BinOp(left, ast.Add() | ast.Sub() | ast.Mult() | ast.Div() as op, right):
                first = self.value(left, depth, None if isinstance(op, ast.Div) else op)
                result = _operated(first, op, self.value(right, depth, op))
            case ast.Call(ast.Name("round"), [operand, *places], []) if len(places) < 2:
                result = _round(self.value(operand, depth), self._places(places))
            case ast.Call(ast.Name(name), [ast.Tuple([_, *_] as items)] | ([_, *_] as items), []):
                result = _applied(name, [self.value(item, depth) for item in items])
            case _:
                raise InputError(f"That is not one expression. {_GRAMMAR}")
        if abs(result.size) >= 10**MAX_DIGITS or 0 < abs(result.size) * 10**MAX_DIGITS < 1:
            raise InputError(f"A number in the expression has over {MAX_DIGITS} digits.")
        return result

    def _number(self, operand: _Operand, after: ast.operator | None) -> _Value:
        size = Fraction(operand.digits) * operand.scale
        is_round = re.fullmatch(r"0|10*|1/10+", str(size))
        is_count = isinstance(after, ast.Div) and size in range(2, _MOST_ADDENDS + 1)
        holders = self._known.holders(operand)
        if not (holders or is_round or is_count):
            raise InputError(
                f"No source has the number {operand.text}. Use only numbers that they have."
            )
        is_scaling = isinstance(after, ast.Mult | ast.Div)
        is_constant = is_count or (is_round and (size <= 1 or is_scaling))
        if holders and None not in holders and not is_constant:
            self.holders.append(list(filter(None, holders)))
        return _Value(size / 100, True) if operand.is_percent else _Value(size)

    def _places(self, nodes: list[ast.expr]) -> int:
        written = ast.unparse(nodes[0]) if nodes else ""
        operand = self._operands.get(written.removeprefix("-"))
        if written and not (operand and operand.digits in range(MAX_DIGITS)):
            raise InputError("round takes a number and its decimal places: round(1.234, 2).")
        return int(operand.digits) * (-1 if written[0] == "-" else 1) if operand else 0


def _operated(left: _Value, op: ast.operator, right: _Value) -> _Value:
    if isinstance(op, ast.Mult):
        return _Value(left.size * right.size, _Value(Fraction(1), True) in (left, right))
    if isinstance(op, ast.Div):
        if not right.size:
            raise InputError("The expression divides by zero.")
        return _Value(left.size / right.size, left.is_percent and not right.is_percent)
    size = left.size + right.size if isinstance(op, ast.Add) else left.size - right.size
    return _Value(size, _Value(Fraction(1)) not in (left, right) and _are_percent([left, right]))


def _are_percent(values: list[_Value]) -> bool:
    if len({value.is_percent for value in values}) > 1:
        raise InputError(
            "The expression mixes percentages with plain numbers. Give % to all or to none, "
            "or multiply, as in 200 * (1 + 15%)."
        )
    return values[0].is_percent


def _applied(name: str, values: list[_Value]) -> _Value:
    sizes = [value.size for value in values]
    total = sum(sizes, Fraction())
    results = {"sum": total, "min": min(sizes), "max": max(sizes)}
    results |= dict.fromkeys(("average", "avg", "mean"), total / len(sizes))
    results |= {"abs": abs(total)} if len(sizes) == 1 else {}
    if name not in results:
        raise InputError(f"An operator is missing, or a function has too many numbers. {_GRAMMAR}")
    return _Value(results[name], _are_percent(values))


def _round(value: _Value, places: int) -> _Value:
    """A half goes away from zero, as in a spreadsheet."""
    step = Fraction(10) ** -(places + 2 * value.is_percent)
    size = floor(abs(value.size) / step + Fraction(1, 2)) * step
    return _Value(-size if value.size < 0 else size, value.is_percent)


def _rounded(value: Decimal) -> str:
    """All of a value with up to six decimals; of another, two decimals or three digits."""
    if int(value.normalize(_DECIMALS).as_tuple().exponent) < -6:
        value = value.quantize(Decimal(10) ** min(-2, value.adjusted() - 2), context=_DECIMALS)
    return f"{value.normalize(_DECIMALS):,f}"


def _written(tokens: list[str | _Operand]) -> str:
    text, is_after_value = "", False
    for token in tokens:
        if isinstance(token, _Operand):
            text += token.text
        elif token in "+-*/" and is_after_value:
            text += f" {token.translate(str.maketrans('*/', '×÷'))} "
        else:
            text += ", " if token == "," else token
        is_after_value = isinstance(token, _Operand) or token == ")"
    return text


def _fewest(holders: list[list[Passage]]) -> list[Passage]:
    """Passages that have all the numbers between them, none of which could be left out."""
    chosen, left = [], holders
    while left:
        candidates = dict.fromkeys(passage for group in left for passage in group)
        chosen.append(best := max(candidates, key=lambda p: sum(p in group for group in left)))
        left = [group for group in left if best not in group]
    for passage in list(chosen):
        others = [other for other in chosen if other != passage]
        if all(any(other in group for other in others) for group in holders):
            chosen = others
    return chosen
