"""Adapts a Jinja template to minja, the C++ template engine in GenieX (github.com/google/minja).

minja implements a subset of Jinja. The names below are those of its commit 021c229.
"""

import re
from collections.abc import Mapping

import jinja2
from jinja2 import nodes

_FILTERS = frozenset({
    "count", "default", "dictsort", "e", "escape", "indent", "int", "items", "join", "last",
    "length", "list", "lower", "map", "reject", "rejectattr", "safe", "select", "selectattr",
    "string", "tojson", "trim", "unique", "upper",
})  # fmt: skip
_TESTS = frozenset({
    "boolean", "defined", "false", "float", "integer", "iterable", "mapping", "none", "number",
    "sequence", "string", "true",
})  # fmt: skip
_METHODS = frozenset({
    "append", "capitalize", "cycle", "endswith", "get", "insert", "items", "keys", "lower",
    "lstrip", "pop", "replace", "rstrip", "split", "startswith", "strip", "title", "upper",
})  # fmt: skip
_MISSING_FUNCTIONS = frozenset({"cycler", "dict", "lipsum"})
# minja looks a filter up like any other function, so a macro can stand in for a missing one.
_MACROS = {
    "capitalize": "{% macro capitalize(s) %}{{ s.lower().capitalize() }}{% endmacro %}",
    "title": "{% macro title(s) %}{{ s.title() }}{% endmacro %}",
    "replace": "{% macro replace(s, old, new) %}{{ s.replace(old, new) }}{% endmacro %}",
}
_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n", "\r": r"\r", "\t": r"\t"})
_UNKNOWN_ESCAPE = re.compile(r"""(?<!\\)(?:\\\\)*\\[^\\nrtbf'"]""")  # minja drops its backslash
_GENERATION_TAG = re.compile(r"{%-?\s*(end)?generation\s*-?%}")  # transformers' extension of Jinja
_JINJA = jinja2.Environment(extensions=["jinja2.ext.loopcontrols"])


def literal(value: object) -> str:
    """Write a JSON value as an expression that Jinja and minja read alike."""
    if isinstance(value, str):
        return f'"{value.translate(_ESCAPES)}"'
    if isinstance(value, Mapping):
        pairs = (f"{literal(key)}: {literal(item)}" for key, item in value.items())
        return "{" + ", ".join(pairs) + " }"  # the space keeps nested braces from closing a tag
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(literal, value)) + "]"
    return repr(value)


def adapted(template: str) -> str:
    """Rewrite the escapes that minja would misread, and define the filters that a macro can."""
    for _, kind, source in list(_JINJA.lex(template)):
        if kind == "string" and _UNKNOWN_ESCAPE.search(source):
            template = template.replace(source, literal(_JINJA.compile_expression(source)()))
    used = {node.name for node in _parsed(template).find_all(nodes.Filter)}
    return "".join(macro for name, macro in _MACROS.items() if name in used) + template


def unsupported(template: str) -> list[str]:
    """Name what a template calls that minja lacks, even after `adapted`."""
    tree = _parsed(template)
    called = [call.node for call in tree.find_all(nodes.Call)]
    filters = {node.name for node in tree.find_all(nodes.Filter)} - _FILTERS - _MACROS.keys()
    tests = {node.name for node in tree.find_all(nodes.Test)} - _TESTS
    methods = {node.attr for node in called if isinstance(node, nodes.Getattr)} - _METHODS
    functions = {node.name for node in called if isinstance(node, nodes.Name)} & _MISSING_FUNCTIONS
    forms = (("| {}", filters), ("is {}", tests), (".{}()", methods), ("{}()", functions))
    return [form.format(name) for form, names in forms for name in sorted(names)]


def _parsed(template: str) -> nodes.Template:
    return _JINJA.parse(_GENERATION_TAG.sub("", template))
