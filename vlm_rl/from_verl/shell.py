"""Follows a shell script's variables and branches to the commands that it would run. It runs none of them."""

import operator
import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

import tree_sitter_bash
from tree_sitter import Language, Node, Parser, Query, QueryCursor

from vlm_rl.data.text_files import open_text
from vlm_rl.errors import UserError
from vlm_rl.from_verl.words import UNKNOWN, UNSET, Words, source_of, unknown

_BASH = Language(tree_sitter_bash.language())
_MAX_BYTES = 1 << 20
_NUMBER_TESTS = {f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}

Status = bool | None  # whether a command succeeds; None: that cannot be known
Branch = tuple[Callable[[], Status], Sequence[Node]]


class Command(NamedTuple):
    words: list[str]
    folder: str
    in_loop: bool


class _Exit(Exception):
    pass


class _Return(_Exit):
    pass


def read_script(path: str) -> str:
    try:
        with open_text(path) as file:
            text = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    if len(text) > _MAX_BYTES or "\0" in text:
        raise UserError(f"{path} is not a script: it is binary, or over 1 MB")
    return text


class Shell:
    def __init__(self, path: str, arguments: Sequence[str]) -> None:
        self.words = Words(self._output_of)
        self.words.variables |= {"@": list(arguments), "0": [path], "BASH_SOURCE": [path], "PWD": [os.getcwd()]}
        self.commands: list[Command] = []
        self.unread: list[str] = []  # sourced files
        self._functions: dict[str, Node] = {}
        self._printed: list[str] = []
        self._loops = 0

    def follow(self, text: str, name: str) -> None:
        try:
            with suppress(_Exit):
                self._run(_parse(text, name))
        except RecursionError:
            raise UserError(f"{name} calls or sources itself without end: give verl's overrides as a list") from None

    def _run_all(self, nodes: Sequence[Node]) -> Status:
        return [True, *(self._run(node) for node in nodes if node.is_named and node.type != "comment")][-1]

    def _run(self, node: Node) -> Status:
        parts = node.named_children
        match node.type:
            case "command":
                return self._command(node, [])
            case "variable_assignment":
                self._assign(node)
            case "unset_command":
                self.words.variables |= {source_of(name): [] for name in parts}
            case "function_definition":
                self._functions[source_of(parts[0])] = parts[-1]
            case "list":
                first, wanted = self._run(parts[0]), node.children[1].type == "&&"
                if first is not None:
                    return self._run(parts[-1]) if first == wanted else first
                self._choose([(lambda: None, parts[1:])], parts[0])
                return None
            case "negated_command":
                return _not(self._run(parts[0]))
            case "test_command":
                return self._test(parts[0]) if parts else False
            case "if_statement":
                clauses = [node, *(one for one in parts if one.type in ("elif_clause", "else_clause"))]
                self._choose(list(map(self._if_branch, clauses)), parts[0])
            case "case_statement":
                items = [one for one in parts if one.type == "case_item"]
                self._choose([self._case_branch(self.words.joined(parts[0]), one) for one in items], parts[0])
            case "for_statement" | "c_style_for_statement" | "while_statement":
                self._loop(node)
            case "redirected_statement":
                printed = list(self._printed)
                # The parser takes the arguments that follow a redirection for more of its targets.
                later = [word for one in parts[1:] for word in one.children_by_field_name("destination")[1:]]
                status = self._command(parts[0], later) if parts[0].type == "command" else self._run(parts[0])
                if any(source_of(one).startswith(">") for one in parts[1:]):
                    self._printed = printed
                return status
            case "pipeline":
                self._run_all(parts)
                self._printed.append(unknown(source_of(node)))
                return None
            case "subshell":
                self._in_subshell(parts)
                return None
            case "compound_statement" if node.children[0].type == "((":
                value = self.words.arithmetic(source_of(node))
                return None if UNKNOWN.search(value) else value != "0"
            case _:
                return self._run_all(parts)
        return True

    def _command(self, node: Node, later: Sequence[Node]) -> Status:
        own = [one for one in node.named_children if one.type != "variable_assignment" and "redirect" not in one.type]
        return self._call(self.words.split(*own, *later))

    def _function(self, body: Node, arguments: list[str]) -> None:
        outer, self.words.variables["@"] = dict(self.words.variables), arguments
        with suppress(_Return):
            self._run(body)
        declared = (one for one in _find("(declaration_command)", body) if one.children[0].type == "local")
        local = {"@", *(source_of(name).partition("=")[0] for one in declared for name in one.named_children)}
        lasting = {name: value for name, value in self.words.variables.items() if name not in local}
        self.words.variables = outer | lasting

    def _assign(self, node: Node) -> None:
        name, value = source_of(node.children[0]), node.child_by_field_name("value")
        before = (self.words.lookup(name) or []) if node.children[1].type == "+=" else []
        if "[" in name:
            name, values = name.partition("[")[0], [unknown(source_of(node))]
        elif value and value.type == "array":
            values = before + self.words.split(*(one for one in value.named_children if one.type != "comment"))
        else:
            values = ["".join(before[:1]) + (self.words.joined(value) if value else "")]
        self.words.variables[name] = values

    def _call(self, words: list[str]) -> Status:
        variables = self.words.variables
        match words:
            case [] | ["true" | ":", *_]:
                return True
            case ["false"] | [_, "-c", "import torch_npu"]:  # how verl's examples look for an NPU, which we do not use
                return False
            case ["exit" | "return" as name, *_]:
                raise _Exit if name == "exit" else _Return
            case [name, *arguments] if name in self._functions:
                self._function(self._functions[name], arguments)
                return None
            case ["source" | ".", path, *_]:
                if (file := Path(variables["PWD"][0], os.path.expanduser(path))).is_file():
                    with suppress(_Return):
                        self._run(_parse(read_script(str(file)), path))
                else:
                    self.unread.append(path)
            case ["eval", *rest]:
                return self._run(_parse(" ".join(rest), "the text after eval"))
            case [*_, "-c" | "-lc", text] if "verl.trainer" in text:
                self._in_subshell([_parse(text, "the text after -c")])
            case ["shift", *count] if "".join(count or "1").isdigit():
                variables["@"] = variables["@"][int("".join(count or "1")) :]
            case ["set", "--", *arguments]:
                variables["@"] = arguments
            case ["read", *names]:
                variables |= {name: [unknown(f"read {name}")] for name in names}
            case ["cd", *_, folder]:
                variables["PWD"] = [os.path.normpath(Path(variables["PWD"][0], os.path.expanduser(folder)))]
            case ["pwd"]:
                self._printed.append(variables["PWD"][0])
            case ["echo", *rest] if not "".join(rest).startswith("-"):
                self._printed.append(" ".join(rest))
            case ["dirname" | "basename" as name, path] if not UNKNOWN.search(path):
                self._printed.append(getattr(os.path, name)(path.rstrip("/")) or ".")
            case _:
                self.commands.append(Command(words, variables["PWD"][0], self._loops > 0))
                self._printed.append(unknown(" ".join(words)))
                return None
        return True

    def _in_subshell(self, nodes: Sequence[Node]) -> None:
        outer = dict(self.words.variables)
        with suppress(_Exit):
            self._run_all(nodes)
        self.words.variables = outer

    def _output_of(self, node: Node) -> str:
        outer, self._printed = self._printed, []
        self._in_subshell(node.named_children)
        output, self._printed = "\n".join(self._printed), outer
        return unknown(source_of(node)) if UNKNOWN.search(output) or not output else output

    def _if_branch(self, clause: Node) -> Branch:
        nodes = [one for one in clause.children if not one.type.endswith("_clause")]
        then = next((place for place, one in enumerate(nodes) if one.type == "then"), 0)
        return lambda: self._run_all(nodes[:then]), nodes[then:]

    def _case_branch(self, value: str, item: Node) -> Branch:
        patterns = item.children_by_field_name("value")
        texts = [self.words.joined(one) for one in patterns]
        status = "*" in texts or _if_known(lambda one, *ways: any(fnmatchcase(one, way) for way in ways), value, *texts)
        return lambda: status, [one for one in item.children if one not in patterns]

    def _choose(self, branches: Sequence[Branch], condition: Node) -> None:
        """Follows the first branch that holds."""
        if not branches:
            return
        holds, body = branches[0]
        if status := holds():
            self._run_all(body)
        elif status is not None:
            self._choose(branches[1:], condition)
        else:
            self._either(lambda: self._run_all(body), lambda: self._choose(branches[1:], condition), condition)

    def _either(self, one: Callable[[], object], other: Callable[[], object], condition: Node) -> None:
        """A variable that depends on which of the two happens is unknown afterwards."""
        before, outcomes = dict(self.words.variables), []
        for follow in (one, other):
            self.words.variables = dict(before)
            with suppress(_Exit):  # the run that the user has in mind did not stop there
                follow()
                outcomes.append(self.words.variables)
        first, last = (outcomes or [before])[0], (outcomes or [before])[-1]
        differing = [name for name in first | last if first.get(name) != last.get(name)]
        self.words.variables = first | {name: [unknown(f"${name} after {source_of(condition)}")] for name in differing}

    def _loop(self, node: Node) -> None:
        variable, values = node.child_by_field_name("variable"), node.children_by_field_name("value")
        body, words = node.named_children[-1], self.words.split(*values) if values else self.words.variables["@"]
        if variable and not re.search(r"[⟦*?{]|break|continue", " ".join([*words, source_of(body).replace("{", "")])):
            for word in words:
                self.words.variables[source_of(variable)] = [word]
                self._run(body)
        elif self.words.variables["@"] or not re.search(r"\$#|\$\{?[1@]|getopts", source_of(node.named_children[0])):
            self._loops += 1
            if variable:
                self.words.variables[source_of(variable)] = [unknown(f"${source_of(variable)} of a loop")]
            self._choose([(lambda: None, [body])], node.named_children[0])
            self._loops -= 1

    def _test(self, node: Node) -> Status:
        if node.type == "parenthesized_expression":
            return self._test(node.named_children[0])
        if node.type not in ("unary_expression", "binary_expression"):
            return _if_known(bool, self.words.joined(node))
        left, sign, right = node.children[0], source_of(node.children[-2]), node.children[-1]
        if sign == "!":
            return _not(self._test(right))
        if sign in ("&&", "-a", "||", "-o") and node.type == "binary_expression":
            both, decisive = (self._test(left), self._test(right)), sign in ("||", "-o")
            return decisive if decisive in both else None if None in both else not decisive
        if sign in ("-n", "-z"):
            return _if_known(lambda text: bool(text) == (sign == "-n"), self.words.joined(right))
        if "_expression" in left.type + right.type:
            return None
        texts = self.words.joined(left), self.words.joined(right)
        if sign in ("=", "==", "!="):
            return _if_known(
                lambda text, pattern: (text == pattern or fnmatchcase(text, pattern)) != (sign == "!="), *texts
            )
        if sign in _NUMBER_TESTS and all(re.fullmatch(r"-?\d+", text) for text in texts):
            return _NUMBER_TESTS[sign](*map(int, texts))
        return None


def _not(status: Status) -> Status:
    return None if status is None else not status


def _if_known(test: Callable[..., bool], *texts: str) -> Status:
    known = [UNSET.sub("", text) for text in texts]
    return None if UNKNOWN.search("".join(known)) else test(*known)


def _parse(text: str, name: str) -> Node:
    """Continued lines are joined first, because the parser would end a word there."""
    source, parser = text.encode(), Parser(_BASH)
    literal = _find("[(comment) (raw_string)]", parser.parse(source).root_node)

    def joined(found: re.Match[bytes]) -> bytes:
        stays = found[0] != b"\\\n" or any(one.start_byte <= found.start() < one.end_byte for one in literal)
        return found[0] if stays else b""

    root = parser.parse(re.sub(rb"(?s)\\.", joined, source) + b"\n").root_node
    if root.has_error:
        fault = next(iter(_find("[(ERROR) (MISSING)]", root)), root)
        near = " ".join(source_of(fault if fault.text else fault.parent or root).split())[:80]
        raise UserError(f"cannot read {name} as a shell script near `{near}`: fix it, or give its overrides as a list")
    return root


def _find(pattern: str, root: Node) -> list[Node]:
    return QueryCursor(Query(_BASH, f"{pattern} @found")).captures(root).get("found", [])
