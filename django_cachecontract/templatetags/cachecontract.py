"""``{% cached "app.name" term=value ... with variable=value ... %} ... {% endcached %}``"""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

from django import template
from django.template import Context, NodeList, TemplateSyntaxError
from django.template.base import FilterExpression, Parser, Token, Variable, token_kwargs
from django.template.loader_tags import BlockNode
from django.utils.safestring import mark_safe

from ..contracts import registry
from ..contracts.declarations import SHARED
from ..functions.calls import CallReader
from ..functions.fragments import render, surroundings
from ..functions.names import claim
from ..functions.terms import CachedFragment, CallContract, refuse_unknown
from ..planning.dependency_keys import digest_of

register = template.Library()

_WORDS = {"SHARED": SHARED, "True": True, "False": False}


class _Declared(NamedTuple):
    template: str | None
    terms: dict[str, Any]
    reader: CallReader


#: Templates may be parsed again and again, and must find the same contract each time.
_declared: dict[str, _Declared] = {}


class CachedNode(template.Node):
    def __init__(
        self, reader: CallReader, source: str, nodes: NodeList, given: dict[str, FilterExpression]
    ) -> None:
        self.reader, self.source, self.nodelist, self.given = reader, source, nodes, given

    def render(self, context: Context) -> str:
        given = {name: value.resolve(context) for name, value in self.given.items()}
        run = partial(render, self.nodelist, context)
        html: str = self.reader.call((self.source, surroundings(context)), given, run)
        return mark_safe(html)


@register.tag
def cached(parser: Parser, token: Token) -> CachedNode:
    bits = token.split_contents()[1:]
    label = _literal("name", parser.compile_filter(bits.pop(0))) if bits else None
    terms = {name: _literal(name, value) for name, value in token_kwargs(bits, parser).items()}
    given = {}
    if bits[:1] == ["with"] and len(bits) > 1:
        del bits[0]
        given = token_kwargs(bits, parser)
    if bits or not (label and isinstance(label, str)):
        raise TemplateSyntaxError('Write {% cached "app.name" term=value with name=value %}.')

    ahead: list[Any] = list(parser.tokens)  # In reverse order.
    nodes = parser.parse(("endcached",))
    body = [f"{each.token_type}{each.contents}" for each in ahead[len(parser.tokens) :]]
    parser.delete_first_token()
    if nodes.get_nodes_by_type(BlockNode):
        raise TemplateSyntaxError(f"{label} holds a block, which each page may fill differently.")
    # The template's name is part of the source, for the sake of {% include "./relative.html" %}.
    place = getattr(parser.origin, "template_name", None)
    reader = _reader(label, _clean(label, terms), place, parser)
    return CachedNode(reader, digest_of(place, token.contents, *body).hex(), nodes, given)


def _literal(name: str, expression: FilterExpression) -> Any:
    if expression.token in _WORDS:
        return _WORDS[expression.token]
    value = expression.var
    value = value.literal if isinstance(value, Variable) else value
    if expression.filters or value is None:
        raise TemplateSyntaxError(
            f"{{% cached %}} takes quoted text or a number as {name}. Variables go after `with`."
        )
    return str.__str__(value) if isinstance(value, str) else value


def _clean(label: str, terms: dict[str, Any]) -> dict[str, Any]:
    try:
        claim(label, "a template fragment")
        refuse_unknown(terms)
    except TypeError as error:
        raise TemplateSyntaxError(str(error)) from None
    if terms.get("tenant") == "SHARED":
        terms["tenant"] = SHARED
    for name in terms.keys() & {"depends", "vary"}:
        terms[name] = str(terms[name]).replace(",", " ").split()
    if "depends" in terms:  # "shop.Product:shop" stands for {"shop.Product": "shop"}.
        parts = [each.partition(":") for each in terms["depends"]]
        terms["depends"] = {model: field or None for model, _, field in parts}
    return terms


def _reader(label: str, terms: dict[str, Any], place: str | None, parser: Any) -> CallReader:
    known = _declared.get(label)
    repeated = (__name__, label) in parser.extra_data
    parser.extra_data[__name__, label] = True
    if known and known.terms == terms:
        return known.reader
    was_edited = known and place and known.template == place and not repeated
    if known and not was_edited:
        where = known.template or "Another template"
        raise TemplateSyntaxError(f"{where} already declares {label}, with other terms.")
    make = partial(CallContract, CachedFragment(name=label.rpartition(".")[2], **terms), label)
    reader = CallReader(registry.add_standalone(label, make))
    _declared[label] = _Declared(place, terms, reader)
    return reader
