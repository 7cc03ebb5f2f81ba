"""Expands the shell's words. What cannot be known stays in the text between ⟦ and ⟧, so that it can be named later."""

import ast
import operator
import os
import re
from collections.abc import Callable, Iterator
from typing import Any

from tree_sitter import Node

UNKNOWN = re.compile("⟦(.*?)⟧")
UNSET = re.compile(r"⟦\$\w+⟧")  # the shell would give nothing, but the user may have set it where the script ran
BREAK = "\0"  # between two words

_PARAMETER = re.compile(r"\$\{?(#?)(\w+|[@*#])(?:\[(.*?)\])?(:?[-=+?]|\}|$)")
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: lambda left, right: int(left / right),
    ast.Mod: lambda left, right: left - right * int(left / right),
    ast.Pow: lambda left, right: int(float(left) ** right),  # a float overflows where an integer would take hours
    ast.USub: operator.neg,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}


def source_of(node: Node) -> str:
    return (node.text or b"").decode()


def unknown(what: str) -> str:
    """With no-break spaces, so that it stays one word."""
    return "⟦" + "\xa0".join(UNKNOWN.sub(r"\1", what).split())[:80] + "⟧"


class Words:
    def __init__(self, output_of: Callable[[Node], str]) -> None:
        self.variables: dict[str, list[str]] = {}  # a plain variable is an array of one, as in bash
        self.from_environment: set[str] = set()
        self._output_of = output_of

    def split(self, *nodes: Node) -> list[str]:
        return [word for node in nodes for word in self._expand(node, False).split(BREAK) if word]

    def joined(self, node: Node) -> str:
        """As in an assignment, which splits nothing."""
        return self._expand(node, False, splits=False).replace(BREAK, " ")

    def lookup(self, name: str) -> list[str] | None:
        if name.isdigit() and name != "0":
            return self.variables["@"][int(name) - 1 : int(name)] or None
        if name in ("*", "#"):
            return self.variables["@"] if name == "*" else [str(len(self.variables["@"]))]
        if name not in self.variables and name in os.environ:
            self.from_environment.add(name)
            return [os.environ[name]]
        return self.variables.get(name)

    def arithmetic(self, text: str) -> str:
        def value_of(name: re.Match[str]) -> str:
            return (self.lookup(name[1] or name[3]) or [name[2] or unknown(f"${name[1] or name[3]}")])[0]

        def evaluate(node: ast.expr) -> int:
            match node:
                case ast.Constant(int(number)):
                    return number
                case ast.UnaryOp(sign, operand):
                    return _OPERATORS[type(sign)](evaluate(operand))
                case ast.BinOp(left, sign, right) | ast.Compare(left, [sign], [right]):
                    return int(_OPERATORS[type(sign)](evaluate(left), evaluate(right)))
            raise KeyError(node)

        numbers = re.sub(r"\$\{(\w+)(?::-(\w+))?\}|\$?([A-Za-z_]\w*|(?<=\$)\d)", value_of, text)
        try:
            return str(evaluate(ast.parse(numbers.strip(), mode="eval").body))
        except (SyntaxError, KeyError, ArithmeticError):
            return unknown(f"$({text})")

    def _expand(self, node: Node, quoted: bool, splits: bool = True) -> str:
        text = source_of(node)
        match node.type:
            case "raw_string":
                return text if quoted else text[1:-1]
            case "string":
                return "".join(self._parts(node, node.start_byte + 1, node.end_byte - 1, True, splits))
            case "simple_expansion" | "expansion":
                return self._parameter(node, quoted, splits)
            case "arithmetic_expansion":
                return self.arithmetic(text[1:])
            case "command_substitution":
                return _fields(self._output_of(node), splits and not quoted)
            case "ansi_c_string" | "brace_expression" | "process_substitution":
                return unknown(text)
        return "".join(self._parts(node, node.start_byte, node.end_byte, quoted, splits))

    def _parts(self, node: Node, start: int, end: int, quoted: bool, splits: bool) -> Iterator[str]:
        """The children between two offsets, and the plain text around them."""

        def plain(first: int, last: int) -> str:
            text = (node.text or b"")[first - node.start_byte : last - node.start_byte].decode()
            return re.sub(r'\\([$`"\\])' if quoted else r"\\(.)", r"\1", text)

        for child in node.named_children:
            if start <= child.start_byte and child.end_byte <= end:
                # In a string, the parser counts the spaces before a `$` as part of what follows.
                yield plain(start, child.start_byte) + _indent(child) + self._expand(child, quoted, splits)
                start = child.end_byte
        yield plain(start, end)

    def _parameter(self, node: Node, quoted: bool, splits: bool) -> str:
        text, indent = source_of(node).lstrip(), len(_indent(node))
        if not (found := _PARAMETER.match(text)):
            return unknown(text)
        count, name, index, sign = found.groups()
        values = self.lookup(name)
        if values and index not in ("@", "*") and name not in ("@", "*"):
            if not (place := self.arithmetic(index or "0")).isdigit():
                return unknown(text)
            values = values[int(place) : int(place) + 1]
        value = (BREAK if "@" in (name, index) else " ").join(values or [])
        if count:
            return str(len(values or []) if index in ("@", "*") else len(value))
        is_set = bool(UNSET.sub("", value)) if sign.startswith(":") else values is not None
        if sign[-1:] in (("+",) if is_set else ("-", "=")):
            start = node.start_byte + indent + len(found[0].encode())
            value = "".join(self._parts(node, start, node.end_byte - 1, quoted, splits))
            if sign.endswith("="):
                self.variables[name] = [value.replace(BREAK, " ")]
            return value
        if sign.endswith("+"):
            return ""
        return unknown(f"${name}") if values is None else _fields(value, splits and not quoted)


def _indent(node: Node) -> str:
    text = source_of(node)
    is_expansion = node.type.endswith(("expansion", "substitution"))
    return text[: len(text) - len(text.lstrip())] if is_expansion else ""


def _fields(value: str, splits: bool) -> str:
    return re.sub(r"[ \t\n]+", BREAK, value) if splits else value
