"""Our template engine against Jinja2, set up as transformers sets it up."""

import random

import pytest
from transformers.utils.chat_template_utils import _compile_jinja_template

from data.driver import Refused

VARIABLES = {
    "s": " Héllo,\u3000wörld\n<b>'x'\x1f ",
    "n": 7,
    "f": 2.5,
    "z": None,
    "xs": [3, 1, 2],
    "ws": ["b", "A", "a", ""],
    "d": {"b": 1e-5, "a": [1e16, 0.1, -0.0, True, None], "é": 'q"\\\n\x7f🙂', "items": {}},
    "ms": [{"role": "user", "n": 2}, {"role": "assistant", "n": 1, "x": {"y": "z"}}],
    "big": 2**70,
}
ATOMS = [*(name for name in VARIABLES if name != "big"), "missing", "0", "-2", "1.5", "true", "[]"]
ATOMS += ["'a'", "''", "'l'", "(1, 'a')", "{'k': 1}", "ms[0]", "d.a", "range(3)|list"]
OPERATORS = "+ - * / // ~ == != < <= > >= in and or"
FILTERS = "length string trim list first last upper lower tojson int float abs sum min max sort"
FILTERS += " title capitalize"
TESTS = "defined none string mapping iterable sequence number boolean integer float true false"
# Jinja2 slices a constant more leniently than a variable, hence the lists with `n`.
FORMS = [
    *(f"(@ {op} @)" for op in OPERATORS.split()),
    *["(@ not in @)", "(n % @)", "(not @)", "(-@)", "(@ if @ else @)", "(@ if @)", "[@, @]"],
    *["(@)[@]", "[@, n][0][1:]", "[@, n][0][::-1]", "[@, n][0][-2:5:2]", "(@).role", "(@ < @ < @)"],
    *(f"(@|{name})" for name in FILTERS.split()),
    *["(@|default(@))", "(@|default(@, true))", "(@|join(@))", "(@|replace(@, 'r'))"],
    *["(@|tojson(indent=2))", "(@|tojson(ensure_ascii=true, sort_keys=true))", "(@|dictsort)"],
    *["(@|select|list)", "(@|reject('none')|list)", "(@|map('string')|list)", "(@|items|list)"],
    *["(@|selectattr('role', 'eq', @)|list)", "(@|map(attribute='n')|join)", "(@|reverse|list)"],
    *["(@|string|indent(2))", "(@|round(1))", "(@|string|unique|list)"],
    *(f"(@ is {name})" for name in TESTS.split()),
    *(f"(@|string).{call}" for call in ["strip()", "lstrip(' H')", "split()", "split('l', 1)"]),
    *(f"(@|string).{call}" for call in ["rsplit(',', 1)", "splitlines()", "title()", "find('l')"]),
    *["(@|string).startswith(('[', ' '))", "(@|string).count('l')", "d.get(@|string, @)"],
]
GROWTH = "{% set a = namespace(x=s) %}{% for i in range(999) %}{% set a.x = @ %}{% endfor %}"
STATEMENTS = [
    "{{ big }} {{ [big]|tojson }} {{ d }} {{ d|tojson(separators=(',', ':')) }} {{ 10 ** 3 }}",
    "{{ 'a\\n\\x41\\u00e9\\101\\q\\\\' \"b\" }} {{ 1_000 }} {{ 1e3 }} {{ xs.0 }} {{ 2 ** -1 }}",
    "{% set x = 1 %}{% for i in xs %}{{ x }}{% set x = i %}{{ x }}{% endfor %}{{ x }}",
    "{% set ns = namespace(t=0) %}{% for i in xs %}{% set ns.t = ns.t + i %}{% endfor %}{{ ns.t }}",
    "{% for i in xs if i > 1 %}{{ loop.index }}/{{ loop.length }}{{ loop.previtem }}{{ loop.last }}"
    "{{ loop.nextitem }}{{ loop.revindex0 }}{{ loop.cycle('a', 'b') }}{% endfor %}",
    "{% for i in xs %}{% if i == 1 %}{% continue %}{% elif i == 2 %}{% break %}{% endif %}{{ i }}"
    "{% else %}none{% endfor %}{% for i in xs %}{% break %}{% else %}broke{% endfor %}",
    "{% for k, v in d.items() %}{{ k }}={{ v }};{% endfor %}{% set a, b = 1, 2 %}{{ b }}{{ a }}",
    "{% macro f(a, b=n) %}{{ a }}{{ b }}{% if a %}{{ f(a - 1, b='x') }}{% endif %}{% endmacro %}"
    "{{ f(2)|upper }}",
    "{% set t | trim %} a{{ n }} {% endset %}[{{ t }}]{% filter upper %}b{{ s }}{% endfilter %}",
    "a {%- raw %} {{ n }}\n {% endraw %}\n{{ {'a': {'b': 1}} }}{# {{ #}\r\nb\r",
    "{{ '<' + s|safe }} {{ '<' ~ s|safe }} {{ s|e }} {{ (s|tojson|safe) + '&' }}",
    "{{ '%s and %d%%' % (s, n) }} {{ '{} {x} {{}}'.format(n, x=xs) }} {{ '%s'|format(f) }}",
    "{% if []|select %}true{% endif %}{{ d['items'] }}{{ ms[0]['keys'] is defined }}",
    "{{ strftime_now('%d %b %Y') }} {{ ms|map(attribute='x.y', default='-')|list if false }}",
    "{% generation %}{% set g = 1 %}{{ g }}{% endgeneration %}{{ g }}{{ ', '.join(ws) }}",
]


def expected(template):
    """Jinja2's output, or None if it fails."""
    try:
        return _compile_jinja_template(template).render(**VARIABLES)
    except Exception:
        return None


def random_expression(rng, depth):
    if depth == 0:
        return rng.choice(ATOMS)
    first, *rest = rng.choice(FORMS).split("@")
    return first + "".join(random_expression(rng, rng.randrange(depth)) + part for part in rest)


def random_layout(rng, depth):
    def tag(opening, body, closing):
        signs = ["", "", "-"] if opening == "{{" else ["", "", "-", "+"]
        return f"{opening}{rng.choice(signs)} {body} {rng.choice(signs)}{closing}"

    parts = []
    for _ in range(rng.randrange(5)):
        parts += rng.choices(
            ["\n", "\n", "  ", "\t", "x", "\r\n", "\u3000", "{ ", "}"], k=rng.randrange(4)
        )
        kind = rng.randrange(4 if depth else 2)
        if kind < 2:
            parts.append(tag("{{", "n", "}}") if kind else tag("{#", "note", "#}"))
        else:
            opening, closing = ("if n", "endif") if kind == 2 else ("for i in 'ab'", "endfor")
            parts += [
                tag("{%", opening, "%}"),
                random_layout(rng, depth - 1),
                tag("{%", closing, "%}"),
            ]
    return "".join(parts) + rng.choice(["", "\n", "\n\n", "  "])


@pytest.mark.parametrize("template", STATEMENTS, ids=range(len(STATEMENTS)))
def test_statements_render_as_in_jinja2(driver, template):
    assert driver.render(template, **VARIABLES) == expected(template)


def test_random_whitespace_control_renders_as_in_jinja2(driver):
    rng = random.Random(0)
    for template in (random_layout(rng, 2) for _ in range(500)):
        assert driver.render(template, **VARIABLES) == expected(template), repr(template)


def test_random_expressions_evaluate_as_in_jinja2(driver):
    rng = random.Random(0)
    rendered = 0
    for template in (f"{{{{ {random_expression(rng, 3)} }}}}" for _ in range(3000)):
        theirs = expected(template)
        if theirs is None:
            continue
        rendered += 1
        try:
            assert driver.render(template, **VARIABLES) == theirs, template
        except Refused as refusal:
            raise AssertionError(f"{template} should be {theirs!r}") from refusal
    assert rendered > 1000


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("\n{{ n|wordwrap }}", 'line 2: the filter "wordwrap" is not supported'),
        ("{% include 'x' %}", 'the tag "include" is not supported'),
        ("{% if n %}", 'expected "endif", found the end of the template'),
        ("{{ s + z }}", "cannot add a string and null"),
        ("{{ missing.x }}", 'cannot read "x" of nothing'),
        ("{{ raise_exception('no ' ~ n) }}", "no 7"),
        ("{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}", "steps"),
        ("{{ range(10 ** 9) }}", "longer than 100,000"),
        ("{{ s * 10 ** 12 }}", "too large"),
        ("{{ xs|tojson(indent=10 ** 12) }}", "too large"),
        ("{{ (s * 9999).replace('l', s * 9999) }}", "too large"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recurses too deeply"),
        ("{{ " + "(" * 9999 + "1" + ")" * 9999 + " }}", "nested too deeply"),
        ("{{ 1" + " + 1" * 9999 + " }}", "too long"),
        *(
            (
                GROWTH.replace("@", x),
                why,
            )
            for x, why in [
                ("a.x + a.x", "too large"),
                ("[a.x, a.x]", "too large"),
                ("[a.x]", "nested"),
                ("a", "cannot hold"),
            ]
        ),
    ],
    ids=lambda text: text[:24],
)
def test_faults_and_runaways_are_refused_with_their_cause(driver, template, message):
    with pytest.raises(Refused, match=message):
        driver.render(template, **VARIABLES)
